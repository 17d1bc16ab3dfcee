//! The table of a device's stations. The engine has the one that creation and destruction change,
//! and the dispatcher a copy that it reads without a lock.

use super::notice::{Notice, Owner};
use super::ru::RuStation;
use super::station::Station;
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Stations {
    /// By QP number.
    pub roce: FxHashMap<u32, Arc<Station>>,
    /// By PIDonFEP.
    pub ru: FxHashMap<u16, Arc<RuStation>>,
}

impl Stations {
    pub fn notice(&self, owner: Owner) -> Option<&Notice> {
        match owner {
            Owner::Qp(number) => Some(&self.roce.get(&number)?.notice),
            Owner::Ru(pid_on_fep) => Some(&self.ru.get(&pid_on_fep)?.notice),
            Owner::Cm | Owner::Uet => None,
        }
    }

    /// Makes the entry for `owner` the same as in `original`.
    pub fn copy(&mut self, owner: Owner, original: &Self) {
        match owner {
            Owner::Qp(number) => copy(number, &original.roce, &mut self.roce),
            Owner::Ru(pid_on_fep) => copy(pid_on_fep, &original.ru, &mut self.ru),
            Owner::Cm | Owner::Uet => {}
        }
    }
}

fn copy<K: Eq + Hash, V: Clone>(key: K, from: &FxHashMap<K, V>, to: &mut FxHashMap<K, V>) {
    match from.get(&key) {
        Some(value) => to.insert(key, value.clone()),
        None => to.remove(&key),
    };
}
