"""A real nginx in front of a daemon."""

import contextlib
import socket
import subprocess

from support.processes import tool, wait_until

CONFIG = """
daemon off;
# It has no effect on a single process, but the default group may not exist.
user root root;
master_process off;
pid nginx.pid;
error_log nginx-errors.log info;
events {{}}
http {{
    access_log nginx-access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen unix:{folder}/nginx.sock {options};
        {location}
    }}
}}
"""


def accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@contextlib.contextmanager
def nginx(folder, location, options="http2"):
    """Gives its address. It logs to nginx-*.log in the folder."""
    config = CONFIG.format(folder=folder, location=location, options=options)
    (folder / "nginx.conf").write_text(config)
    command = [tool("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    # Later releases warn of settings that earlier ones need.
    start_log = folder / "nginx-start.log"
    with start_log.open("w") as stream, subprocess.Popen(command, stderr=stream) as process:
        try:
            wait_until(
                lambda: accepts(folder / "nginx.sock") or process.poll() is not None, "nginx"
            )
            assert process.poll() is None, start_log.read_text()
            yield f"unix:{folder}/nginx.sock"
        finally:
            process.terminate()
