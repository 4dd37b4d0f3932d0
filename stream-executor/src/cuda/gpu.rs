//! An open GPU: what its streams and programs share.

use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys;

use super::driver::{Context, Owned, describe};
use super::function::Function;
use super::gate::Gate;
use super::pool::DriverPool;
use super::staging::Staging;
use crate::{DeviceDescription, Error};

/// All that it holds is made at first use.
pub(crate) struct Gpu {
    ordinal: usize,
    pub(super) context: Context,
    pub(super) gate: Arc<Gate>,
    pub(super) pool: OnceLock<DriverPool>,
    pub(super) staging: Staging,
    /// Copies to the host have a stream of their own, so that they wait for no later run.
    pub(super) downloads: OnceLock<Owned<sys::CUstream>>,
    /// The kernels that steer conditional graph nodes.
    pub(super) deciders: OnceLock<[Function; 2]>,
    /// Events to record again.
    pub(super) spare_events: Mutex<Vec<Owned<sys::CUevent>>>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<(Arc<Self>, DeviceDescription), Error> {
        // Describing may need the context too, and would otherwise make one and destroy it.
        let context = Context::open(ordinal)?;
        let description = describe(ordinal)?;
        let gpu = Self {
            ordinal,
            context,
            gate: Gate::of(ordinal),
            pool: OnceLock::new(),
            staging: Staging::default(),
            downloads: OnceLock::new(),
            deciders: OnceLock::new(),
            spare_events: Mutex::default(),
        };
        Ok((Arc::new(gpu), description))
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal
    }
}
