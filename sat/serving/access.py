"""Where the server listens and whom it answers: its settings, its API key and its socket. This imports no torch."""

import importlib.util
import ipaddress
import os
import re
import socket
from dataclasses import dataclass

from sat.config import Config, setting
from sat.errors import ConfigError
from sat.files import read_text, user_path

KEY_VARIABLE = "SAT_API_KEY"
#: What a client can send as a bearer token, and be sure that it arrives unchanged.
_KEY = re.compile("[!-~]{1,1024}")
_HOST_NAME = re.compile(r"[\w.-]+")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Config):
    """The settings of the HTTP side of a server. `SchedulerSettings` has those of its batches."""

    host: str = setting("127.0.0.1", "the address to listen on (default: 127.0.0.1); all but loopback need an API key")
    port: int = setting(8000, "the port to listen on (default: 8000); 0 takes a free one", low=0, high=65535)
    api_key_file: str | None = setting(None, f"a file that holds the API key (default: the variable {KEY_VARIABLE})")
    allowed_hosts: tuple[str, ...] = setting((), "further names by which clients reach the server", one_or_more=True)
    max_body_mb: float = setting(16.0, "the largest body of a request, in MiB (default: 16)", low=0.001, high=4096)
    client_timeout: float = setting(30.0, "seconds for a client to send its request (default: 30)", low=0.1, high=86400)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.allowed_hosts:
            if not (_HOST_NAME.fullmatch(name) or ip_address(name)):
                raise ConfigError(
                    f"allowed_hosts has {name!r}. Use a name like llm.example.com, with no scheme or port."
                )


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the address that `host` spells, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def check_installed() -> None:
    """Raise if a package of the extra `serve` is missing."""
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"Serving needs {package}. Install it with: pip install 'sat-transformers[serve]'")


class Listener:
    """A bound socket and the API key that guards it. Making one checks the settings, so do so before loading a model.

    Clients are refused until a server listens on the socket.
    """

    def __init__(self, settings: ServerSettings, api_key: str | None = None) -> None:
        check_installed()
        self.settings, self.api_key = settings, _api_key(settings, api_key)
        try:
            found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"host is {settings.host!r}, which is no address ({error}). Try 127.0.0.1.") from None
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self.is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not self.is_loopback and self.api_key is None:
            raise ConfigError(
                f"Other machines can reach {settings.host}, so it needs an API key. Set {KEY_VARIABLE}, or pass "
                "--api-key-file. To serve only this machine, leave out --host."
            )
        # asyncio turns Nagle's delay off only if the socket names its protocol, which socket.create_server's does not.
        self.socket = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":  # elsewhere it would let another program take the port
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            raise ConfigError(
                f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. Choose another --host or "
                "--port; port 0 takes a free one."
            ) from None
        host, port = self.socket.getsockname()[:2]
        #: The `base_url` of an OpenAI client.
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def _api_key(settings: ServerSettings, given: str | None) -> str | None:
    """Return the caller's key, or else the file's, or else the environment's. An error never quotes it."""
    if given is not None:
        key, place = given, "api_key"
    elif settings.api_key_file is not None:
        try:
            key, place = read_text(user_path(settings.api_key_file), 1 << 20), settings.api_key_file
        except OSError as error:  # the name is left out, as it may be the key itself
            raise ConfigError(f"--api-key-file cannot be read: {error.strerror}. Name a file with the key.") from None
    elif os.environ.get(KEY_VARIABLE):
        key, place = os.environ[KEY_VARIABLE], KEY_VARIABLE
    else:
        return None
    if not _KEY.fullmatch(key.strip()):
        raise ConfigError(
            f"{place} must hold only the API key: one word of up to 1024 ASCII characters. To make one, run: "
            "python -c 'import secrets; print(secrets.token_urlsafe())'"
        )
    return key.strip()
