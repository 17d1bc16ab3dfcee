//! The receive QPs of one user on one device, in memory that all its [`Members`] map.
//!
//! A process may be killed between any two steps. So each change takes effect by one word, and who
//! is alive is asked of the claims. Every access is sequentially consistent.

use super::{DomainId, Members, ReceiveQp, stored};
use crate::host::claim::AnyClaim;
use crate::host::mapping::Mapping;
use crate::host::sync::Mutex;
use crate::host::{Result, error};
use crate::verbs::{Event, QpAttr, QpState};
use crate::wire::roce::{Psn, Qpn};
use crate::wire::{Slot, SlotSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const ENTRIES: usize = 1 << 14;
/// Creation goes round at least this many entries, so that a number is not soon used again.
const LEAST_ENTRIES: usize = 256;

/// The words before the entries: where to look for a free one, how many have ever been in use, and for
/// each slot whether it has news.
const CURSOR: usize = 0;
const USED: usize = 1;
const NEWS: usize = 2;
const HEADER: usize = NEWS + Slot::COUNT;

/// The words of an entry. The attributes are there twice, and its version says which are in force.
const PROGRESS: usize = 0;
const MSN: usize = 1;
const USERS: usize = 2;
const WATCHERS: usize = 4;
/// The slot of the process that is changing its attributes, plus one.
const MODIFIER: usize = 6;
const EVENTS: usize = 7;
const ATTRIBUTES: usize = EVENTS + Entry::EVENTS.len();
const ENTRY: usize = ATTRIBUTES + 2 * stored::WORDS;

/// These bits are set in the number of a receive QP, and in that of no other RoCE QP. The others are
/// the entry's index and, above it, random ones.
const MARK: u32 = 0xe00;
const BELOW_MARK: u32 = MARK.trailing_zeros();
const ABOVE_MARK: u32 = BELOW_MARK + MARK.count_ones();

pub fn is_receive_qp(number: u32) -> bool {
    number & MARK == MARK
}

fn index_of(number: u32) -> usize {
    (number >> ABOVE_MARK << BELOW_MARK | (number % (1 << BELOW_MARK))) as usize % ENTRIES
}

fn number_of(index: usize, random: u64) -> u32 {
    let bits = (random as usize).wrapping_mul(ENTRIES) as u32 | index as u32;
    Qpn::new(bits >> BELOW_MARK << ABOVE_MARK | MARK | (bits % (1 << BELOW_MARK))).get()
}

fn modifier(slot: Slot) -> u64 {
    u64::from(slot.number()) + 1
}

/// All of a receive QP that changes with its traffic, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub psn: Psn,
    pub state: QpState,
    /// Whether a packet has arrived since RTR.
    pub is_established: bool,
    /// Changes with the attributes.
    pub version: u16,
    /// Changes when it is reset, or the entry gets another QP.
    pub epoch: u32,
}

impl Progress {
    pub fn can_fail(self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Error)
    }

    fn unpack(word: u64) -> Self {
        Self {
            psn: Psn::new(word as u32),
            state: *QpState::ALL.get((word >> 24 & 7) as usize).unwrap_or(&QpState::Error),
            is_established: word >> 27 & 1 == 1,
            version: (word >> 28) as u16,
            epoch: (word >> 44) as u32,
        }
    }

    fn pack(self) -> u64 {
        u64::from(self.psn.get())
            | (self.state as u64) << 24
            | u64::from(self.is_established) << 27
            | u64::from(self.version) << 28
            | u64::from(self.epoch) << 44
    }
}

/// One process's view.
pub struct Table {
    pub members: Members,
    pub slot: Slot,
    memory: Arc<Mapping>,
    membership: Mutex<Option<AnyClaim>>,
}

impl Table {
    pub const BYTES: usize = (HEADER + ENTRIES * ENTRY) * size_of::<u64>();

    /// It needs the lock. What the slot's last holder has used, we do not.
    pub fn join(members: Members, slot: Slot, memory: Arc<Mapping>) -> Result<Self> {
        if size_of_val(memory.words()) != Self::BYTES {
            return Err(error!(EPROTO, "another process's table of XRC QPs has the wrong size"));
        }
        let table = Self { members, slot, memory, membership: Mutex::default() };
        table.keep_only(SlotSet(!SlotSet::of(slot).0));
        (0..table.used()).for_each(|index| table.at(index).unlock());
        *table.membership.lock() = Some(table.members.join(slot)?);
        Ok(table)
    }

    /// To the others it is as if this process had been killed. It must change nothing afterwards.
    pub fn leave(&self) {
        self.membership.lock().take();
    }

    pub fn has_left(&self) -> bool {
        self.membership.lock().is_none()
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.memory.words()[index]
    }

    fn used(&self) -> usize {
        (self.word(USED).load(SeqCst) as usize).clamp(LEAST_ENTRIES, ENTRIES)
    }

    fn at(&self, index: usize) -> Entry<'_> {
        Entry { table: self, words: &self.memory.words()[HEADER + index * ENTRY..][..ENTRY] }
    }

    /// The place of the QP with this number. It may have another, or none.
    pub fn entry(&self, number: u32) -> Entry<'_> {
        self.at(index_of(number))
    }

    /// The QP with this number, if it has a user.
    pub fn find(&self, number: u32) -> Option<ReceiveQp> {
        let entry = is_receive_qp(number).then(|| self.entry(number))?;
        Some(entry.load().0).filter(|qp| qp.number == number && entry.has_live_user())
    }

    fn keep_only(&self, slots: SlotSet) {
        for entry in (0..self.used()).map(|index| self.at(index)) {
            let others = |set| SlotSet(entry.slots(set).0 & !slots.0);
            others(USERS).iter().for_each(|slot| entry.mark(USERS, slot, false));
            others(WATCHERS).iter().for_each(|slot| entry.mark(WATCHERS, slot, false));
        }
    }

    /// Makes a QP in RESET with us as its user, and gives its number. It needs the lock.
    pub fn create(&self, domain: DomainId, attr: QpAttr, random: impl Fn() -> u64) -> Result<u32> {
        let (cursor, used) = (self.word(CURSOR).load(SeqCst) as usize % ENTRIES, self.used());
        let find_free = || {
            let mut indices = (cursor..cursor + used).map(|index| index % used);
            indices.find(|&index| self.at(index).slots(USERS).is_empty())
        };
        let index = match find_free() {
            Some(index) => index,
            None => {
                self.keep_only(self.members.all()?);
                let index = find_free().or((used < ENTRIES).then_some(used)).ok_or_else(|| {
                    error!(ENOMEM, "a user's processes have {ENTRIES} XRC receive QPs on a device")
                })?;
                // Many at once, so that the search for the dead is rare.
                self.word(USED).store((used + used / 4).min(ENTRIES) as u64, SeqCst);
                index
            }
        };
        self.word(CURSOR).store(index as u64 + 1, SeqCst);
        let entry = self.at(index);
        let taken = [entry.load().0.number, Qpn::MULTICAST.get()];
        let mut numbers = std::iter::repeat_with(|| number_of(index, random()));
        let number = numbers.find(|number| !taken.contains(number)).expect("it is endless");
        let qp = ReceiveQp { number, domain, attr, peer: None };
        while !entry.replace(entry.progress().state, &qp) {}
        entry.set_user(true);
        // If the last QP's users were killed, nobody has said that it has ended.
        self.leave_news(entry.slots(WATCHERS));
        Ok(number)
    }

    /// Whether one of our receive QPs has changed since `take_news`.
    pub fn has_news(&self) -> bool {
        self.news(self.slot).load(SeqCst) != 0
    }

    pub fn take_news(&self) -> bool {
        self.has_news() && self.news(self.slot).swap(0, SeqCst) != 0
    }

    fn leave_news(&self, slots: SlotSet) {
        slots.iter().for_each(|slot| self.news(slot).store(1, SeqCst));
    }

    fn news(&self, slot: Slot) -> &AtomicU64 {
        self.word(NEWS + usize::from(slot.number()))
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    table: &'a Table,
    words: &'a [AtomicU64],
}

impl Entry<'_> {
    /// What all users are told of, in the order in which one connection can cause them.
    pub const EVENTS: [Event; 5] = [
        Event::CommunicationEstablished,
        Event::QpAccessError,
        Event::QpRequestError,
        Event::QpFatal,
        Event::LastWqeReached,
    ];

    pub fn progress(self) -> Progress {
        Progress::unpack(self.words[PROGRESS].load(SeqCst))
    }

    /// Returns whether `change` has made one.
    fn update(self, change: impl Fn(Progress) -> Option<Progress>) -> bool {
        let change = |word| change(Progress::unpack(word)).map(Progress::pack);
        self.words[PROGRESS].fetch_update(SeqCst, SeqCst, change).is_ok()
    }

    fn attributes(&self, version: u16) -> &[AtomicU64] {
        &self.words[ATTRIBUTES + usize::from(version % 2) * stored::WORDS..][..stored::WORDS]
    }

    pub fn load(self) -> (ReceiveQp, Progress) {
        loop {
            let version = self.progress().version;
            let words = std::array::from_fn(|index| self.attributes(version)[index].load(SeqCst));
            let progress = self.progress();
            if progress.version == version {
                let mut qp = stored::unpack(words);
                (qp.attr.state, qp.attr.rq_psn) = (progress.state, progress.psn.get());
                return (qp, progress);
            }
        }
    }

    /// Keeps other users from changing its attributes. Unlike the table's lock, this takes no descriptor.
    pub fn try_lock(self) -> bool {
        let (word, ours) = (self.words[MODIFIER].load(SeqCst), modifier(self.table.slot));
        let holder = Slot::all().find(|&slot| modifier(slot) == word);
        !holder.is_some_and(|slot| self.table.members.has_any(SlotSet::of(slot)))
            && self.words[MODIFIER].compare_exchange(word, ours, SeqCst, SeqCst).is_ok()
    }

    /// Does nothing unless our slot has the lock.
    pub fn unlock(self) {
        let _ = self.words[MODIFIER].compare_exchange(modifier(self.table.slot), 0, SeqCst, SeqCst);
    }

    /// Gives it new attributes, unless it has left the state `from`. It needs the entry's lock or, if
    /// that has no user, the table's.
    pub fn replace(self, from: QpState, qp: &ReceiveQp) -> bool {
        let (version, state) = (self.progress().version.wrapping_add(1), qp.attr.state);
        let places = self.attributes(version).iter();
        places.zip(stored::pack(qp)).for_each(|(place, word)| place.store(word, SeqCst));
        let begins = state == QpState::Reset || (from, state) == (QpState::Init, QpState::Rtr);
        if begins {
            self.words[MSN].store(0, SeqCst);
        }
        self.update(|old| {
            let mut new = Progress { state, version, ..old };
            if begins {
                (new.psn, new.is_established) = (Psn::new(qp.attr.rq_psn), false);
                new.epoch += 1;
            }
            (old.state == from).then_some(new)
        })
    }

    /// How many messages it has executed.
    pub fn msn(self) -> u32 {
        self.words[MSN].load(SeqCst) as u32
    }

    /// A request has been executed. Only the process whose SRQ it names can have done that.
    pub fn advance(self, epoch: u32, psn: Psn, msn: u32) {
        self.words[MSN].store(msn.into(), SeqCst);
        self.update(|old| (old.epoch == epoch).then_some(Progress { psn, ..old }));
    }

    pub fn establish(self, epoch: u32) {
        self.update(|old| (old.epoch == epoch).then_some(Progress { is_established: true, ..old }));
    }

    /// Returns whether it is this call that has taken it to the error state.
    pub fn fail(self, epoch: u32) -> bool {
        self.update(|old| {
            (old.epoch == epoch && old.can_fail())
                .then_some(Progress { state: QpState::Error, ..old })
        })
    }

    pub fn raise(self, event: Event) {
        let place = Self::EVENTS.iter().position(|&shared| shared == event);
        place.inspect(|place| _ = self.words[EVENTS + place].fetch_add(1, SeqCst));
    }

    /// How often each of [`Self::EVENTS`] has happened. Read from the last, so that none is seen
    /// without those before it.
    pub fn event_counts(self) -> [u64; Entry::EVENTS.len()] {
        let mut counts = [0; _];
        let places = counts.iter_mut().zip(&self.words[EVENTS..ATTRIBUTES]);
        places.rev().for_each(|(count, word)| *count = word.load(SeqCst));
        counts
    }

    fn slots(self, set: usize) -> SlotSet {
        let half = |index: usize| u128::from(self.words[set + index].load(SeqCst));
        SlotSet(half(1) << 64 | half(0))
    }

    fn mark(self, set: usize, slot: Slot, is_in: bool) {
        let (word, bit) = (&self.words[set + usize::from(slot.number() / 64)], slot.number() % 64);
        if is_in {
            word.fetch_or(1 << bit, SeqCst)
        } else {
            word.fetch_and(!(1 << bit), SeqCst)
        };
    }

    /// Whether this process has it open. Opening needs the lock.
    pub fn set_user(self, is_user: bool) {
        self.mark(USERS, self.table.slot, is_user);
    }

    /// Whether this process executes its requests, and so has to hear of its end.
    pub fn set_watcher(self, is_watcher: bool) {
        self.mark(WATCHERS, self.table.slot, is_watcher);
    }

    /// Those that have it open, or had when they ended.
    pub fn users(self) -> SlotSet {
        self.slots(USERS)
    }

    pub fn has_live_user(self) -> bool {
        let users = self.users();
        users.contains(self.table.slot) || self.table.members.has_any(users)
    }

    /// Leaves news for the other users and watchers, and returns who they are.
    pub fn announce(self) -> SlotSet {
        let others =
            SlotSet((self.users().0 | self.slots(WATCHERS).0) & !SlotSet::of(self.table.slot).0);
        self.table.leave_news(others);
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_number_leads_back_to_its_entry(index in 0..ENTRIES, random: u64) {
            let number = number_of(index, random);
            prop_assert!(is_receive_qp(number) && number == Qpn::new(number).get());
            prop_assert_eq!(index_of(number), index);
        }

        #[test]
        fn whatever_is_in_an_entry_survives_a_round_trip(words: [u64; stored::WORDS], word: u64) {
            let (qp, progress) = (stored::unpack(words), Progress::unpack(word));
            prop_assert_eq!(stored::unpack(stored::pack(&qp)), qp);
            prop_assert_eq!(Progress::unpack(progress.pack()), progress);
        }
    }
}
