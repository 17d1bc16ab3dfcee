//! The worker's way for short descriptors, which are most of what local programs send.
//!
//! An endpoint reads them straight from their ring and answers at once. It leaves whatever is unusual
//! where it is, for [`super::receive`].

use super::endpoint::EndpointId;
use super::worker::{Step, Worker};
use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::link::{Links, ShortReader};

impl<P: Platform> Engine<P> {
    /// Also returns whether the links may have more for us.
    #[inline(always)]
    pub(super) fn receive_short(&self, worker: &mut Worker<P>, now: Time) -> (Step, bool) {
        let (mut step, endpoints) = (Step::default(), &worker.endpoints);
        let has_more = self.links.receive_short(
            &mut worker.inbox,
            #[inline(always)]
            |reader| {
                let (_, endpoint) =
                    endpoints.at(EndpointId::index_of_descriptor(reader.addressee()))?;
                step.one_sided |= endpoint.receive_short(self, now, reader)?;
                step.has_worked = true;
                Some(())
            },
        );
        (step, has_more)
    }
}
