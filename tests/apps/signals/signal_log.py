"""signal_log.py [own-group]: prints each signal that it gets, and ends at the last real-time one."""

import os
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if "own-group" in sys.argv:
    os.setpgid(0, 0)
print("READY", os.getpid(), flush=True)
while (number := signal.sigwaitinfo(signal.valid_signals()).si_signo) != signal.SIGRTMAX:
    print("GOT", int(number), flush=True)
