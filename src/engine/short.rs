//! The worker's way for short descriptors, which are most of what local programs send.
//!
//! An endpoint reads them straight from their ring and answers at once. It leaves whatever is unusual
//! where it is, for [`super::receive`].

use super::endpoint::EndpointId;
use super::table::EndpointTable;
use super::worker::Step;
use super::{Engine, Platform};
use crate::host::clock::Time;
use crate::link::{Links, ShortReader};

impl<P: Platform> Engine<P> {
    /// Also returns whether the links may have more for us.
    #[inline(always)]
    pub(super) fn receive_short(&self, endpoints: &EndpointTable<P>, now: Time) -> (Step, bool) {
        let mut step = Step::default();
        let has_more = self.links.receive_short(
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
