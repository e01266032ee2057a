"""nginx on one TLS port before the services, with the configuration that docs/operations.md gives."""

import socket
from contextlib import contextmanager, suppress

from testkit import backends
from testkit.manual import FENCE, PAGES
from veilsearch.services import Services, credentials

# One process, so that a kill ends all of it, and no file outside the test's folder.
AROUND = """
daemon off; master_process off; pid nginx.pid; error_log stderr info;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    {server}
}}
"""


class Nginx(backends.Server):
    """`services` must have the credentials in `made`. `changes` replace text in the configuration."""

    def __init__(self, folder, services, made, changes=None):
        super().__init__(folder)
        [self.port], self.services = backends.free_ports(1), services
        self.address = f"127.0.0.1:{self.port}"
        self.location = f"https://{self.address}"
        self.access = {"token": (made / "client/write.token").read_text(), "ca_file": made / "client/ca.crt"}
        [server] = [
            code for kind, code in FENCE.findall(PAGES["operations.md"].read_text()) if kind == "nginx"
        ]
        for old, new in {
            "listen 443": f"listen {self.address}",
            **{f":{7400 + n};": f":{services.settings.port + n};" for n in range(3)},
            "/etc/veilsearch": str(made),
            **(changes or {}),
        }.items():
            assert old in server
            server = server.replace(old, new)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "nginx.conf").write_text(AROUND.format(server=server))
        self.command = [backends.program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


@contextmanager
def behind_nginx(folder, **settings):
    """New credentials, services with them, and nginx in front."""
    credentials.create(folder / "credentials", [], 1)
    with (
        Services(credentials=folder / "credentials/server", **settings) as services,
        Nginx(folder / "nginx", services, folder / "credentials") as nginx,
    ):
        yield nginx
