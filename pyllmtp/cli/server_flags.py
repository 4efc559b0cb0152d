"""The flags that only a server uses."""

from pyllmtp.cli.flags import listed
from pyllmtp.cli.llama_flags import Works

_OFF = {"action": "store_false"}
SERVER_FLAGS = [
    Works("-a --alias", "The model's names in the API, with commas.", {"type": listed}),
    Works("--host", "Addresses, or a path ending in .sock. Default: 127.0.0.1.", {"type": listed}),
    Works("--port", "Default: 8080. With 0, any free one.", {"type": int}),
    Works("--reuse-port", "Share the port with other processes.", {"action": "store_true"}),
    Works("--api-key", "With commas. All routes but /health and the page need one.", {}),
    Works("--api-key-file", "The same, one to a line. # starts a comment.", {"metavar": "FILE"}),
    Works("--ssl-key-file", "For HTTPS, in PEM.", {"metavar": "FILE"}),
    Works("--ssl-cert-file", "For HTTPS, in PEM.", {"metavar": "FILE"}),
    Works("--cors-origins", "Web origins to allow besides loopback, or *.", {"type": listed}),
    Works("--api-prefix", "The start of every path.", {"metavar": "PREFIX"}),
    Works("--max-queue", "Requests that may wait. Default: 64.", {"type": int, "metavar": "N"}),
    Works("--sse-ping-interval", "Seconds between keep-alives. Default: 1.", {"type": float}),
    Works("--sleep-idle-seconds", "Unload the model after this long idle.", {"type": float}),
    Works("--slot-save-path", "The folder for /slots to save in.", {"metavar": "FOLDER"}),
    Works("--slots", "Answer GET /slots. This is the default.", {"action": "store_true"}),
    Works("--no-slots", "Do not.", _OFF | {"dest": "slots"}),
    Works("--ui --webui", "Serve the chat page. This is the default.", {"action": "store_true"}),
    Works("--no-ui --no-webui", "Do not.", _OFF | {"dest": "ui"}),
    Works("--path", "Serve this folder's files in place of the page.", {"metavar": "FOLDER"}),
    Works("--embd-normalize", "-1 for none, 0 for int16, or a p-norm. Default: 2.", {"type": int}),
]
SERVER_DEFAULTS = {
    "alias": [],
    "host": ["127.0.0.1"],
    "port": 8080,
    "reuse_port": False,
    "api_key": None,
    "api_key_file": None,
    "ssl_key_file": None,
    "ssl_cert_file": None,
    "cors_origins": [],
    "api_prefix": "",
    "max_queue": 64,
    "sse_ping_interval": 1.0,
    "sleep_idle_seconds": -1,
    "slot_save_path": None,
    "slots": True,
    "ui": True,
    "path": None,
    "embd_normalize": 2,
}
