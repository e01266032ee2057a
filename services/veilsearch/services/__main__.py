"""A service as the launcher's child. It is sent its settings, and replies once it serves."""

import asyncio
import os
import signal
import sys

from veilsearch.services.children import listen, reply
from veilsearch.services.server import serve

if __name__ == "__main__":
    settings = listen(on_orphaned=lambda: os.kill(os.getpid(), signal.SIGTERM)).get()
    try:
        asyncio.run(serve(sys.argv[1], settings, on_ready=lambda: reply("ready")))
    except OSError as error:
        reply(error)
        sys.exit(1)
