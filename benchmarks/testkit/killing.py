"""A `revoke` or a `copy` that is killed at a chosen moment, in a module that a child process can import."""

import os
import signal
from itertools import count

from veilsearch.client import Client
from veilsearch.client.transport.folder import FolderTransport


def killed_at(moment, operation, folder, key):
    """Runs in a child, which dies just before or just after one of its calls that store anything."""
    moments = count()

    def fatal(method):
        def call(*arguments):
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            result = method(*arguments)
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    FolderTransport.write, FolderTransport.put_blobs = map(
        fatal, (FolderTransport.write, FolderTransport.put_blobs)
    )
    with (
        Client(folder / "source", key, state_dir=folder / "state") as client,
        Client(folder / "target", key, state_dir=folder / "state") as other,
    ):
        if operation == "copy":
            client.copy_collection("c", to=other)
        else:
            client.collection("c").revoke("leaver")
