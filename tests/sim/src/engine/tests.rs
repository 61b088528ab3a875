//! Queues driven by hand.
