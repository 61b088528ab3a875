fn main() {
    // The runtime closes its tools when it shuts down, but the agent's thread and fork handler live on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Every copy has this name, wherever it was loaded from.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libgpu-trace-agent.so");
    // See `os::old_glibc`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=stat64,--wrap=fstat64");
}
