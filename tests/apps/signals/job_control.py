"""job_control.py WORD...: types into a shell on a terminal. The words go before each command that it starts."""

import os
import pty
import shlex
import sys
import time

READER = """
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
if "own-group" in sys.argv:
    os.setpgid(0, 0)
print("reading")
while (line := input()) != "end":
    print(line.upper())
sys.exit(7)
"""

with open("reader.py", "w") as file:
    file.write(READER)
shell, terminal = pty.fork()
if shell == 0:
    os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], os.environ | {"PS1": "prompt>", "HISTFILE": ""})
unread = ""


def expect(text):
    """Returns what came before the text."""
    global unread
    while text not in unread:
        more = os.read(terminal, 4096).decode()
        print(more, end="", flush=True)
        unread += more
    before, _, unread = unread.partition(text)
    return before


def press(keys):
    os.write(terminal, keys.encode())


def await_job_in_foreground():
    while os.tcgetpgrp(terminal) == shell:
        time.sleep(0.01)


expect("prompt>")
for mode in ["same-group", "own-group"]:
    press(f"{shlex.join(sys.argv[1:])} python3 reader.py {mode}\n")
    expect("reading")
    press("one\n")
    expect("ONE")
    press("\x03")
    expect("interrupted")
    press("\x1a")
    assert "interrupted" not in expect("Stopped")
    expect("prompt>")
    press("fg\n")
    await_job_in_foreground()
    press("two\nend\n")
    assert "TWO" in expect("prompt>")
    press("echo status $?\n")
    assert expect("prompt>").split()[-1] == "7"
