"""job_control.py WORD...: types into a shell on a terminal. The words go before each command that it starts."""

import os
import pty
import shlex
import sys
import time
from pathlib import Path

# It waits for SIGINT on a thread. Python would run a handler only after the next line, if that came just before the read.
READER = """
import os, signal, sys, threading, time
def report_interrupts():
    while signal.sigwait([signal.SIGINT]):
        os.write(1, b"interrupted\\n")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
threading.Thread(target=report_interrupts, daemon=True).start()
if "own-group" in sys.argv:
    os.setpgid(0, 0)
with open("reader.pid", "w") as file:
    file.write(str(os.getpid()))
print("reading")
while (line := input()) != "end":
    print(line.upper())
    while line == "page" and not os.path.exists("paged"):
        time.sleep(0.01)
sys.exit(7)
"""

# Like a pager, it reads keys from the terminal, here when its input asks for that.
PAGER = """
import sys
for line in sys.stdin:
    print(line, end="", flush=True)
    if line == "PAGE\\n":
        print("pager got", open("/dev/tty").readline(), end="", flush=True)
        open("paged", "w").close()
print("pager got", open("/dev/tty").readline(), end="", flush=True)
"""

for name, program in [("reader.py", READER), ("pager.py", PAGER)]:
    with open(name, "w") as file:
        file.write(program)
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


def await_stopped_reader():
    """The shell waits only for `timeout`. Until the reader has run and stopped, its read can take what is typed next."""
    stat = Path("/proc", Path("reader.pid").read_text(), "stat")
    while stat.read_text().rpartition(") ")[2][0] != "T":
        time.sleep(0.01)


expect("prompt>")
words = shlex.join(sys.argv[1:])
for mode in ["same-group", "own-group"]:
    press(f"{words} python3 reader.py {mode}\n")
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

# `timeout` makes a group of its own, and is not stopped when its child is.
press(f"{words} timeout 60 head -1 >line; tr a-z A-Z <line\n")
press("three\n")
expect("THREE")
expect("prompt>")

press(f"{words} timeout 60 python3 -u reader.py | python3 pager.py\n")
expect("reading")
press("page\n")
expect("PAGE")
press("key\n")
expect("pager got key")
press("four\n")
expect("FOUR")
press("\x1a")
expect("Stopped")
expect("prompt>")
await_stopped_reader()
press("fg\n")
await_job_in_foreground()
press("five\nend\nquit\n")
expect("FIVE")
expect("pager got quit")
expect("prompt>")
