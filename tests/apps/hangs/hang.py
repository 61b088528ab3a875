"""hang.py SCENARIO LIBRARY CODE_OBJECT: HIP through ctypes. The scenarios differ in who has the GIL."""

import ctypes
import os
import signal
import sys

scenario, library, code_object = sys.argv[1:]
hip = ctypes.CDLL(library)
hip_with_gil = ctypes.PyDLL(library)
module, stream, word = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()


def check(status):
    assert status == 0, status


def launch(name):
    kernel, arguments = ctypes.c_void_p(), (ctypes.c_void_p * 1)(ctypes.addressof(word))
    check(hip.hipModuleGetFunction(ctypes.byref(kernel), module, name))
    check(hip.hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None))


def ready():
    signal.alarm(120)
    print("READY", os.getpid(), flush=True)


def train_step():
    launch(b"gate")
    ready()
    check(hip.hipStreamSynchronize(stream))  # gate waits here


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
def on_done(*_):
    print("the callback ran")


def destroy_event():
    # Nothing from here on gives up the GIL.
    sys.setswitchinterval(1000)
    launch(b"gate")
    check(hip.hipStreamAddCallback(stream, on_done, None, 0))
    ready()
    ctypes.c_uint.from_address(word.value).value = 1
    check(hip_with_gil.hipDeviceSynchronize())  # callback waits here


check(hip.hipInit(0))
check(hip.hipModuleLoad(ctypes.byref(module), code_object.encode()))
check(hip.hipStreamCreate(ctypes.byref(stream)))
check(hip.hipHostMalloc(ctypes.byref(word), ctypes.c_size_t(4096), 0x40000000))
ctypes.c_uint.from_address(word.value).value = 0
{"gate": train_step, "callback": destroy_event}[scenario]()
