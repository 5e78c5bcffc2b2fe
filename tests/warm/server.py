"""Imports torch once, and forks for each script that `client.py` hands over: `server.py SOCKET MODULE...`.

It runs under the preloaded library but without the hooks, and its imports must leave the GPU alone. So each
fork can join its client's rehearsal. It is run with `-c`, so that its frames don't pass for the user's.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading


def next_script(listener):
    """Returns only in a process that is to run one."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            break
        client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        supervise(pid, client)
    os.setpgid(0, 0)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    return request


def supervise(pid, client):
    """The script and its client end together, whichever ends first."""

    def end_script():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    os.setpgid(pid, pid)
    threading.Thread(target=lambda: (client.recv(1), end_script()), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    end_script()
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % status)
    os._exit(0)


def run(folder, environment, arguments):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    startup, *others = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv, sys.path[:1] = arguments, [os.path.dirname(os.path.abspath(arguments[0])), *others]
    runpy.run_path(os.path.join(startup, "sitecustomize.py"))
    runpy.run_path(arguments[0], run_name="__main__")


gc.disable()
for name in sys.argv[2:]:
    importlib.import_module(name)
gc.freeze()
gc.enable()
server = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
print("ready")
run(**next_script(server))
