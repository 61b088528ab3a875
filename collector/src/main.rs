fn main() -> std::process::ExitCode {
    gpu_trace::cli::main()
}
