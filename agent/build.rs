fn main() {
    // The runtime closes its tools when it shuts down, but the agent's thread and fork handler live on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
