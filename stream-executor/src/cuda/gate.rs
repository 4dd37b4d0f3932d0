//! Keeping apart what the driver and CUPTI cannot take from two threads at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard, RwLock};

/// The locks of one context. Those of other GPUs are independent, so no rank keeps another from queueing its share.
#[derive(Default)]
pub(super) struct Gate {
    graphs: ReentrantMutex<()>,
    /// Shared by captures. A wait only tries for it, since it may come from a handler that is being captured.
    captures: RwLock<()>,
    /// Waits take turns, so that one does not take another for a capture.
    waits: Mutex<()>,
}

impl Gate {
    /// A GPU has one context, however often it is opened.
    pub(super) fn of(ordinal: usize) -> Arc<Self> {
        static GATES: Mutex<BTreeMap<usize, Arc<Gate>>> = Mutex::new(BTreeMap::new());
        GATES.lock().entry(ordinal).or_default().clone()
    }

    /// Held to build, patch, launch or destroy a graph. Once CUPTI is in the process, whether we or a profiler brought
    /// it, it deadlocks with the driver or corrupts its own tables if two threads do those at once.
    pub(super) fn turn_at_graphs(&self) -> ReentrantMutexGuard<'_, ()> {
        self.graphs.lock()
    }

    /// Calls `capture` once no thread waits for the whole context.
    pub(super) fn capturing<T>(&self, capture: impl FnOnce() -> T) -> T {
        let _shared = self.captures.read();
        capture()
    }

    /// Calls `wait`, unless a stream is being captured.
    pub(super) fn unless_capturing<T>(&self, wait: impl FnOnce() -> T) -> Option<T> {
        let _turn = self.waits.lock();
        self.captures.try_write().map(|_alone| wait())
    }
}
