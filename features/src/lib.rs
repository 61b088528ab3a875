//! Only the manifest matters. Cargo gives a dependency the features that the packages of one command ask for, and
//! compiles it anew, with all that depends on it, for each set. Both programs depend on this crate, which asks for what
//! the other one and the tests do. `cargo xtask lint` says when it lacks something.
