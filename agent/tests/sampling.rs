//! The sampling state machine under loom: the agent's own code, in every order of its threads' steps, on a device that
//! fails the test if counters and samples overlap.

#[path = "../src/sampling/machine.rs"]
pub mod machine;

use loom::{
    sync::{Condvar, Mutex, MutexGuard},
    thread,
};
use machine::{Call, Device, Failure, Machine, Outcome, Phase};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

#[derive(Default)]
struct Hardware {
    is_wanted: bool,
    is_sampling: bool,
    has_samples: bool,
    is_counting: bool,
    /// The next such call fails.
    failing: Option<Call>,
    calls: Vec<Call>,
}

#[derive(Clone, Default)]
struct Gpu(Arc<(Mutex<Hardware>, Machine)>);

/// loom's waits never time out.
fn never() -> Instant {
    Instant::now() + Duration::from_secs(3600)
}

impl Gpu {
    fn hardware(&self) -> MutexGuard<'_, Hardware> {
        lock(&self.0.0)
    }

    fn call(&self, call: Call, effect: impl FnOnce(&mut Hardware)) -> bool {
        let hardware = &mut *self.hardware();
        hardware.calls.push(call);
        let fails = hardware
            .failing
            .take_if(|failing| *failing == call)
            .is_some();
        // The worst case of a start that fails is that it has worked.
        if !fails || call == Call::Start {
            effect(hardware);
        }
        assert!(
            !(hardware.is_sampling && hardware.is_counting),
            "sampling began during a counter pass"
        );
        !fails
    }

    fn want(&self, is_wanted: bool) -> Outcome {
        self.hardware().is_wanted = is_wanted;
        self.0.1.follow_recording(never())
    }

    fn suspend(&self, is_suspended: bool) -> Outcome {
        self.0.1.suspend(is_suspended, never())
    }

    /// Returns whether it could run.
    fn counter_pass(&self) -> bool {
        if self.suspend(true).is_err() {
            return false;
        }
        for is_counting in [true, false] {
            let mut hardware = self.hardware();
            assert!(
                !hardware.is_sampling && !hardware.has_samples,
                "a counter pass met sampling"
            );
            hardware.is_counting = is_counting;
        }
        true
    }
}

impl Device for Gpu {
    fn is_wanted(&mut self) -> bool {
        self.hardware().is_wanted
    }

    fn start(&mut self) -> bool {
        self.call(Call::Start, |hardware| {
            (hardware.is_sampling, hardware.has_samples) = (true, true)
        })
    }

    fn stop(&mut self) -> bool {
        self.call(Call::Stop, |hardware| hardware.is_sampling = false)
    }

    fn flush(&mut self) -> bool {
        self.call(Call::Flush, |hardware| {
            hardware.has_samples = hardware.is_sampling
        })
    }

    fn rest(&mut self) {
        assert!(
            !self.hardware().is_sampling,
            "the lease was given up while sampling"
        );
    }
}

fn model(scenario: impl Fn(&Gpu) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let gpu = Gpu::default();
        let mut device = gpu.clone();
        let served = gpu.clone();
        let worker =
            thread::spawn(move || served.0.1.serve(&mut device, |_| Duration::MAX, |_| {}));
        scenario(&gpu);
        assert_eq!(gpu.0.1.end(never()), Ok(Phase::Off));
        worker.join().unwrap();
        assert!(!gpu.hardware().has_samples);
    });
}

fn beside(gpu: &Gpu, work: impl FnOnce(&Gpu) + 'static) -> thread::JoinHandle<()> {
    let gpu = gpu.clone();
    thread::spawn(move || work(&gpu))
}

#[test]
fn a_global_start_never_overrides_a_suspension() {
    model(|gpu| {
        let starter = beside(gpu, |gpu| assert!(gpu.want(true).is_ok()));
        assert!(gpu.counter_pass());
        starter.join().unwrap();
        assert_eq!(gpu.suspend(false), Ok(Phase::On));
    });
}

#[test]
fn a_replay_ends_in_the_state_that_was_asked_for_meanwhile() {
    model(|gpu| {
        assert_eq!(gpu.want(true), Ok(Phase::On));
        let stopper = beside(gpu, |gpu| assert_eq!(gpu.want(false), Ok(Phase::Off)));
        assert!(gpu.counter_pass() && gpu.suspend(false).is_ok());
        stopper.join().unwrap();
        assert!(!gpu.hardware().is_sampling);
    });
}

#[test]
fn a_caller_is_not_misled_by_anothers_transition_that_fails() {
    for call in [Call::Stop, Call::Flush] {
        model(move |gpu| {
            assert_eq!(gpu.want(true), Ok(Phase::On));
            gpu.hardware().failing = Some(call);
            let stopper = beside(gpu, |gpu| _ = gpu.want(false));
            assert!(gpu.counter_pass() || gpu.counter_pass());
            stopper.join().unwrap();
        });
    }
}

#[test]
fn a_counter_pass_may_meet_the_end() {
    model(|gpu| {
        assert_eq!(gpu.want(true), Ok(Phase::On));
        let ender = beside(gpu, |gpu| assert_eq!(gpu.0.1.end(never()), Ok(Phase::Off)));
        assert!(gpu.counter_pass());
        ender.join().unwrap();
    });
}

#[test]
fn each_failure_is_returned_and_a_retry_works() {
    model(|gpu| {
        gpu.hardware().failing = Some(Call::Start);
        assert_eq!(
            [gpu.want(true), gpu.want(true)],
            [Err(Failure::Refused(Call::Start)), Ok(Phase::On)]
        );
        for call in [Call::Stop, Call::Flush] {
            gpu.hardware().failing = Some(call);
            assert_eq!(gpu.suspend(true), Err(Failure::Refused(call)));
            assert!(gpu.counter_pass());
            assert_eq!(gpu.suspend(false), Ok(Phase::On));
        }
    });
}

#[test]
fn a_stop_holds_until_a_restart() {
    model(|gpu| {
        assert_eq!(gpu.want(true), Ok(Phase::On));
        assert!(gpu.counter_pass() && gpu.counter_pass());
        assert_eq!(gpu.suspend(false), Ok(Phase::On));
        assert_eq!(
            gpu.hardware().calls,
            [Call::Start, Call::Stop, Call::Flush, Call::Start]
        );
    });
}
