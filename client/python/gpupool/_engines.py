"""What the plug-ins for inference engines share: their settings, and the form of their keys."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from gpupool._cache import Cache
from gpupool._errors import InvalidArgumentError
from gpupool._objects import Client, connect

SETTINGS = (
    "servers", "namespace", "timeout", "token_file",
    "tls_ca", "tls_cert", "tls_key", "tls_server_name", "insecure",
)  # fmt: skip


def open_cache(engine: str, settings: Mapping[str, Any]) -> tuple[Client, Cache]:
    """It calls no server. The namespace is the engine's name, unless the settings have one."""
    for name in settings:
        if name.lower() in ("token", "gpupool_token"):
            raise InvalidArgumentError(
                f"{engine} logs its settings, so they must not have a token: set GPUPOOL_TOKEN or "
                'GPUPOOL_TOKEN_FILE in its environment, or give the setting "token_file"'
            )
        if name not in SETTINGS:
            raise InvalidArgumentError(
                f"gpupool has no setting {name!r}: it has {', '.join(SETTINGS)}"
            )
    options = dict(settings)
    namespace = options.pop("namespace", engine.lower())
    # The text "false" would count as true.
    if not isinstance(options.get("insecure", False), bool):
        raise InvalidArgumentError(f"insecure must be true or false, not {options['insecure']!r}")
    client = connect(**options)
    return client, client.cache(namespace)


def scoped_keys(scope: object, keys: Iterable[str]) -> list[bytes]:
    """The cache's keys for an engine's, which may have any length.

    The scope is whatever else decides a value's bytes. It must have the same JSON in every process.
    """
    # JSON has no raw NUL, so no two pairs of a scope and a key run together alike.
    prefix = json.dumps(scope, default=str).encode() + b"\0"
    return [hashlib.sha256(prefix + key.encode(errors="surrogatepass")).digest() for key in keys]
