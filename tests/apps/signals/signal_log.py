"""signal_log.py [own-group|own-session]: prints each signal that it gets, and ends at the last real-time one."""

import os
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if "own-group" in sys.argv:
    os.setpgid(0, 0)
if "own-session" in sys.argv:
    os.setsid()
print("READY", os.getpid(), flush=True)
# No test's clean-up reaches another group, so it fails by itself when nothing comes.
while (number := signal.sigtimedwait(signal.valid_signals(), 120).si_signo) != signal.SIGRTMAX:
    print("GOT", int(number), flush=True)
