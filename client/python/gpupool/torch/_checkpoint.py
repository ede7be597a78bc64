"""One call of from_pretrained, fixed to one state of its files, and the name that it gets."""

import contextlib
import inspect
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from gpupool import InvalidArgumentError, UnavailableError
from gpupool.torch._attributes import AttributeWalk
from gpupool.torch._digests import digest_text, first_difference

OLDEST_MAJOR_VERSION = 5
USE_DEVICE = "it places the weights itself; use device="
UNSUPPORTED = {
    **dict.fromkeys(("device_map", "max_memory", "offload_folder", "offload_buffers"), USE_DEVICE),
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config", "device_mesh"), USE_DEVICE),
    **dict.fromkeys(("quantization_config", "gguf_file"), "a quantizer makes state of its own"),
    **dict.fromkeys(("state_dict", "adapter_kwargs", "code_revision"), "it is not in the source"),
    "output_loading_info": "only the first worker loads",
}
# These options say how to get the files, and not which files.
ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
NOT_IN_NAME = (*ACCESS, "revision", "tqdm_class", "torch_dtype")
# These attributes of a config differ between processes, or between two spellings of one folder.
INCIDENTAL = frozenset({"_original_object_hash", "name_or_path", "_name_or_path"})
# Such files may grow in the folder of the model while workers start.
LOG_SUFFIXES = (".log", ".out", ".err")
# How often a file system's clock advances, if it keeps fractions of a second and if it does not.
FINE_TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000
MAX_SOURCE_BYTES, MAX_CLASS_BYTES = 300, 100


def _json_form(value: object) -> object:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, transformers.PreTrainedConfig | transformers.GenerationConfig):
        settings = sorted(item for item in vars(value).items() if item[0] not in INCIDENTAL)
        return [type(value).__qualname__, settings]
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _subclass_code(model_class: type) -> list[str]:
    """What the caller's own subclasses are made of, which no library's version stands for.

    Their source is not enough: a class may have none, or get values from a function that makes it.
    """
    parts = []
    walk = AttributeWalk(torch.nn.Module())
    for ancestor in model_class.__mro__:
        if ancestor.__module__.partition(".")[0] in ("transformers", "torch"):
            continue
        with contextlib.suppress(OSError, TypeError):
            parts.append(inspect.getsource(ancestor))
        for name, member in sorted(vars(ancestor).items()):
            value = getattr(member, "__func__", member)
            # transformers keeps caches in private attributes of a class.
            if inspect.isfunction(value) or not name.startswith("_"):
                parts.append(f"{name} {walk.digest(value)}")
    return parts


def _list_files(folder: Path) -> dict[str, list[int]]:
    """What shows a change to each file. It includes the ctime, since a copy can keep the mtime."""
    files = {}
    for path in sorted(folder.iterdir()):
        # It may be gone by now, or be a link to nothing.
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and path.suffix not in LOG_SUFFIXES:
                status = path.stat()
                files[path.name] = [
                    status.st_ino,
                    status.st_size,
                    status.st_mtime_ns,
                    status.st_ctime_ns,
                ]
    return files


def _settled_files(folder: Path) -> dict[str, list[int]]:
    """Waits until the file system's clock has moved on, so that any later write leaves a sign."""
    files = _list_files(folder)
    newest = max((status[-1] for status in files.values()), default=0)
    tick = FINE_TICK_NS if newest % 10**9 else COARSE_TICK_NS
    until_next_tick = max(newest + tick - time.time_ns(), 0)
    time.sleep(min(until_next_tick, tick) / 1e9)
    return files


def _tail(text: str, size_bytes: int) -> str:
    return text.encode(errors="replace")[-size_bytes:].decode(errors="ignore")


class Checkpoint:
    """A model class, its source and its options. Making one refuses what cannot be shared."""

    def __init__(
        self, model_class: Any, source: str, arguments: Sequence[object], options: Mapping[str, Any]
    ) -> None:
        self.model_class, self.source = model_class, source
        self._arguments, self._options = arguments, dict(options)
        self._folder: Path | None = None
        if int(transformers.__version__.partition(".")[0]) < OLDEST_MAJOR_VERSION:
            self.refuse_version(f"it needs version {OLDEST_MAJOR_VERSION}")
        self._check_options()
        if os.path.exists(source):
            self._version = self._fix_folder_state()
        else:
            self._version = self._fix_commit()
        self._check_files()

    def refuse(self, reason: str) -> NoReturn:
        raise InvalidArgumentError(
            f"{self.source} cannot be shared as {self.model_class.__name__}: {reason}"
        )

    def refuse_version(self, reason: object) -> NoReturn:
        self.refuse(f"transformers {transformers.__version__} is not supported: {reason}")

    def from_pretrained(self) -> Any:
        return self.model_class.from_pretrained(self.source, *self._arguments, **self._options)

    def name(self, form: str) -> str:
        """Words that a person can recognise, and a digest of all that decides the weights."""
        options = {key: value for key, value in self._options.items() if key not in NOT_IN_NAME}
        options["dtype"] = self._options.get("dtype") or self._options.get("torch_dtype") or "auto"
        terms = {}
        for key, value in sorted({**options, "*model_args": self._arguments}.items()):
            try:
                terms[key] = json.dumps(value, default=_json_form)
            except (TypeError, ValueError) as error:
                self.refuse(f"the option {key} cannot be part of a name, since {error}")
        location = os.path.realpath(self.source) if self._folder else self.source
        kind = self.model_class
        code = [kind.__module__, kind.__qualname__, _subclass_code(kind)]
        versions = [sys.implementation.cache_tag, torch.__version__, transformers.__version__]
        setting = [*versions, str(torch.get_default_dtype())]
        digest = digest_text(json.dumps([form, location, self._version, code, setting, terms]))
        words = [_tail(location, MAX_SOURCE_BYTES), _tail(kind.__name__, MAX_CLASS_BYTES)]
        dtype = json.loads(terms["dtype"])
        if isinstance(dtype, str):
            words.append(dtype)
        return ":".join([*words, digest[:16]])

    def check_unchanged(self, weight_files: Sequence[str]) -> None:
        """Checks, after a load, that the files which it read are those that the name stands for."""
        if self._folder is None:
            return
        for file in map(Path, weight_files):
            if file.parent.resolve() != self._folder or file.name not in self._version:
                self.refuse(f"{file} is not directly in {self._folder}")
        name = first_difference(_list_files(self._folder), self._version)
        if name:
            raise UnavailableError(
                f"{self._folder / name} changed while the model was loaded; try again"
            )

    def _check_options(self) -> None:
        for key, reason in UNSUPPORTED.items():
            value = self._options.get(key)
            # A value of 0 counts as given: device_map=0 names a GPU.
            if value is not None and value is not False:
                self.refuse(f"the option {key} is not supported: {reason}")
        if isinstance(self._options.get("config"), str | os.PathLike):
            self.refuse("the option config must be a config object, not a place to find one")

    def _location(self) -> dict[str, Any]:
        keys = (*ACCESS, "revision", "subfolder")
        return {key: self._options[key] for key in keys if self._options.get(key) is not None}

    def _fix_folder_state(self) -> Any:
        """Returns the state of the files, which `check_unchanged` later holds them to."""
        if not os.path.isdir(self.source):
            self.refuse("it is a file, not a folder")
        self._folder = Path(self.source, self._options.get("subfolder") or "").resolve()
        return _settled_files(self._folder)

    def _fix_commit(self) -> Any:
        """Returns the commit that the revision means now, and makes later calls use that one."""
        try:
            path = transformers.utils.cached_file(self.source, "config.json", **self._location())
        except OSError:
            self._refuse_adapter()
            raise
        # The cache keeps each commit's files in snapshots/COMMIT.
        depth = len(Path(self._options.get("subfolder") or "").parts)
        snapshot = Path(path).parents[depth]
        if snapshot.parent.name != "snapshots":
            self.refuse(f"the path {path} does not show its commit")
        self._options["revision"] = snapshot.name
        return snapshot.name

    def _refuse_adapter(self) -> None:
        if transformers.utils.find_adapter_config_file(self.source, **self._location()):
            self.refuse("it is an adapter, whose base model can change apart from it")

    def _check_files(self) -> None:
        self._refuse_adapter()
        given = self._options.get("config")
        if given is not None:
            config = given.to_dict()
        else:
            config, _ = transformers.PreTrainedConfig.get_config_dict(
                self.source, **self._location()
            )
        if config.get("quantization_config"):
            self.refuse(f"it has a quantization_config, and {UNSUPPORTED['quantization_config']}")
        if self._options.get("trust_remote_code") and "--" in str(config.get("auto_map")):
            self.refuse("its auto_map names code in another repository")
