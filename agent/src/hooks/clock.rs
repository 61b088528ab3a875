//! The times that the program reads from its signals. They leave out the passes that it must not see.

use crate::{
    agent,
    hsa::{
        Gpu, SUCCESS, Signal, Status, Tables,
        table::{AMD, Entry},
    },
};

type Timing = extern "C" fn(Gpu, Option<Signal>, Option<&mut [u64; 2]>) -> Status;
const DISPATCH_TIME: Entry<Timing> = Entry::new(AMD, 4);

/// The hook stays, as an event from before the recording's end may be compared with one from after it.
pub fn install(tables: &mut Tables) {
    tables.replace_for_good(DISPATCH_TIME, dispatch_time);
}

extern "C" fn dispatch_time(
    gpu: Gpu,
    signal: Option<Signal>,
    mut times: Option<&mut [u64; 2]>,
) -> Status {
    let status = DISPATCH_TIME.original()(gpu, signal, times.as_deref_mut());
    if let Some(times) = times.filter(|_| status == SUCCESS) {
        agent::with(|agent| {
            agent.measuring.clocks.with(gpu, |clock| {
                *times = times.map(|time| clock.reading_at(time))
            })
        });
    }
    status
}
