//! The ranks that a watcher saw end.

use gpu_trace_model::evidence::Departed;

use crate::{Link, peers::Peer, phrases};

/// How many launches, and how many calls, are shown. The saved dump has more.
const EVENTS_SHOWN: usize = 4;

/// The ended processes of a job whose place nobody has taken, the first to end first.
pub fn of<'a>(job: &[Peer<'a>]) -> Vec<&'a Departed> {
    let mut found: Vec<&Departed> = Vec::new();
    let holds = |peer: &Peer, rank| peer.view.process.job.rank == rank && !peer.view.process.forked;
    for peer in job {
        // A rank's helpers have its number, and launch nothing.
        let (workers, helpers): (Vec<_>, _) = peer
            .view
            .dump
            .departed
            .iter()
            .rev()
            .partition(|departed| !departed.launches.is_empty());
        for departed in workers.into_iter().chain::<Vec<_>>(helpers) {
            let rank = departed.job.rank;
            let is_replaced = rank.is_some() && job.iter().any(|peer| holds(peer, rank));
            let is_known = found
                .iter()
                .any(|it| it.job.rank == rank && (rank.is_some() || it.pid == departed.pid));
            let is_rank = rank.is_some() || !departed.launches.is_empty();
            if is_rank
                && !is_replaced
                && !is_known
                && peer.view.process.job.is_peer_of(&departed.job, true)
            {
                found.push(departed);
            }
        }
    }
    found.sort_by_key(|departed| std::cmp::Reverse(departed.ago_ms));
    found
}

/// `rank 5, pid 41205, has died (killed by SIGKILL)`
pub fn phrase(departed: &Departed) -> String {
    let pid = departed.pid;
    let who = departed.job.rank.map_or(format!("pid {pid}"), |rank| {
        format!("rank {rank}, pid {pid},")
    });
    let how = departed
        .ending
        .as_ref()
        .map(|ending| format!(" ({ending})"));
    format!("{who} has died{}", how.unwrap_or_default())
}

pub fn links(departed: &Departed) -> Vec<Link> {
    let link = |depth, text: String, details| Link {
        pid: departed.pid,
        depth,
        text,
        details,
        step: None,
    };
    let rank = departed
        .job
        .rank
        .map(|rank| format!("rank {rank}  "))
        .unwrap_or_default();
    let ago = phrases::seconds(departed.ago_ms);
    let head = link(
        0,
        format!(
            "{rank}pid {}  ended {ago} earlier  {}",
            departed.pid, departed.command
        ),
        Vec::new(),
    );
    let lists = [
        ("last launches seen", &departed.launches),
        ("last calls to the driver", &departed.calls),
    ];
    let lists = lists.into_iter().filter(|(_, events)| !events.is_empty());
    let last = |events: &[String]| events[events.len().saturating_sub(EVENTS_SHOWN)..].to_vec();
    std::iter::once(head)
        .chain(lists.map(|(title, events)| link(1, title.into(), last(events))))
        .collect()
}
