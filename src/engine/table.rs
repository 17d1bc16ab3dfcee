//! A process's endpoints, by id.

use super::Platform;
use super::endpoint::{AnyEndpoint, EndpointId, EndpointLock};
use crate::host::sync::Mutex;
use std::sync::Arc;

type Shared<P> = Arc<dyn EndpointLock<P>>;
type Page<P> = [Option<(EndpointId, Shared<P>)>; PAGE];

const PAGE: usize = 128;
const PAGES: usize = EndpointId::COUNT.div_ceil(PAGE);

/// Ids are dense, so it needs no hashing. Only the pages that have an endpoint exist.
pub struct EndpointTable<P>(Box<[Option<Box<Page<P>>>; PAGES]>);

impl<P: Platform> EndpointTable<P> {
    pub fn new() -> Self {
        Self(Box::new([const { None }; PAGES]))
    }

    /// It may be a QP whose number has another slot than the caller's has.
    #[inline(always)]
    pub fn at(&self, index: usize) -> Option<&(EndpointId, Shared<P>)> {
        self.0.get(index / PAGE)?.as_ref()?[index % PAGE].as_ref()
    }

    #[inline]
    pub fn get(&self, id: EndpointId) -> Option<&Mutex<dyn AnyEndpoint<P>>> {
        self.at(id.index()).filter(|(found, _)| *found == id).map(|(_, endpoint)| endpoint.any())
    }

    pub fn insert(&mut self, id: EndpointId, endpoint: Shared<P>) {
        let page =
            self.0[id.index() / PAGE].get_or_insert_with(|| Box::new([const { None }; PAGE]));
        page[id.index() % PAGE] = Some((id, endpoint));
    }

    pub fn remove(&mut self, id: EndpointId) {
        self.0[id.index() / PAGE].take_if(|page| {
            page[id.index() % PAGE] = None;
            page.iter().all(Option::is_none)
        });
    }

    /// The QPs come before the connection manager.
    pub fn iter(&self) -> impl Iterator<Item = (EndpointId, &Mutex<dyn AnyEndpoint<P>>)> {
        let entries = self.0.iter().flatten().flat_map(|page| page.iter().flatten());
        entries.map(|(id, endpoint)| (*id, endpoint.any()))
    }
}
