use std::process::ExitCode;

use gpu_sim::{EXIT_FATAL, Options};

fn main() -> ExitCode {
    match gpu_sim::run(&Options::from_command_line()) {
        Ok(status) => gpu_sim::exit_as(status),
        Err(error) => {
            eprintln!("gpu-sim: {error:#}");
            ExitCode::from(EXIT_FATAL)
        }
    }
}
