//! An endpoint's queue pairs, by key and by the number that requests give.

use crate::verbs::{Origin, Qp, QpState, RuNumber, RuQp};
use crate::wire::uet::ses::ReturnCode;
use rustc_hash::FxHashMap;
use slab::Slab;

/// Names a QP of an endpoint until it is removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpKey(u32);

pub struct Qps {
    all: Slab<RuQp>,
    by_number: FxHashMap<RuNumber, QpKey>,
    /// The last that was found there.
    last_addressed: QpKey,
    pub pid_on_fep: u16,
    /// QPs that a completion has put into the error state, by overrunning their CQ.
    pub overrun: Vec<QpKey>,
    /// QPs that hold their completions until the ACKs have left.
    holding: Vec<QpKey>,
    /// The request at hand, with the key of its PDC as the sender.
    pub origin: Origin,
}

impl Qps {
    pub fn new(pid_on_fep: u16) -> Self {
        let (all, by_number, overrun, holding, origin) = Default::default();
        Self { all, by_number, last_addressed: QpKey(0), pid_on_fep, overrun, holding, origin }
    }

    pub fn insert(&mut self, qp: RuQp) -> QpKey {
        let number = qp.number();
        let key = QpKey(self.all.insert(qp) as u32);
        self.by_number.insert(number, key);
        key
    }

    pub fn remove(&mut self, key: QpKey) -> RuQp {
        let qp = self.all.remove(key.0 as usize);
        self.by_number.remove(&qp.number());
        self.overrun.retain(|&other| other != key);
        self.holding.retain(|&other| other != key);
        qp
    }

    pub fn iter(&self) -> impl Iterator<Item = (QpKey, &RuQp)> {
        self.all.iter().map(|(key, qp)| (QpKey(key as u32), qp))
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_pid(&self, pid_on_fep: u16) -> bool {
        pid_on_fep == self.pid_on_fep && !self.is_empty()
    }

    /// The QP that takes a request for `number` from the job `job_id`.
    #[inline]
    pub fn addressed(&self, number: RuNumber, job_id: u32) -> Result<QpKey, ReturnCode> {
        let found = self.by_number.get(&number).map(|&key| (key, &self[key]));
        match found.filter(|(_, ru)| ru.qp.state() == QpState::Rts) {
            Some((_, ru)) if !takes_job(ru, job_id) => Err(ReturnCode::BAD_JOB),
            Some((key, _)) => Ok(key),
            None if self.has_pid(number.pid_on_fep()) => Err(ReturnCode::BAD_INDEX),
            None => Err(ReturnCode::BAD_PID),
        }
    }

    /// The same, and quicker for the same QP as last time.
    #[inline(always)]
    pub fn find_addressed(&mut self, number: RuNumber, job_id: u32) -> Option<QpKey> {
        let is_it = |ru: &RuQp| {
            ru.number() == number && ru.qp.state() == QpState::Rts && takes_job(ru, job_id)
        };
        if !self.all.get(self.last_addressed.0 as usize).is_some_and(is_it) {
            self.last_addressed = self.addressed(number, job_id).ok()?;
        }
        Some(self.last_addressed)
    }

    #[inline(always)]
    pub fn hold_reports(&mut self, key: QpKey) -> &mut Qp {
        let qp = &mut self.all.get_mut(key.0 as usize).unwrap_or_else(|| no_such_qp()).qp;
        if qp.hold_reports(self.origin) {
            self.holding.push(key);
        }
        qp
    }

    #[inline]
    pub fn held_reports(&self) -> usize {
        self.holding.iter().map(|&key| self[key].qp.held_reports()).sum()
    }

    #[inline(always)]
    pub fn release_reports(&mut self) {
        while let Some(key) = self.holding.pop() {
            let qp = &mut self[key].qp;
            qp.release_reports();
            if qp.has_failed() {
                self.completed(key);
            }
        }
    }

    pub fn release_answered(&mut self, is_answered: impl Fn(Origin) -> bool) {
        for index in 0..self.holding.len() {
            let key = self.holding[index];
            self[key].qp.release_answered(&is_answered);
            self.completed(key);
        }
    }

    /// Must follow whatever may have added a completion.
    #[inline(always)]
    pub fn completed(&mut self, key: QpKey) {
        if self[key].qp.state() == QpState::Error && !self.overrun.contains(&key) {
            self.overrun.push(key);
        }
    }
}

#[inline(always)]
fn takes_job(ru: &RuQp, job_id: u32) -> bool {
    !ru.number().is_relative() || ru.job_id == Some(job_id)
}

/// The slab's own panic has arguments, which its callers prepare even when they need none.
#[cold]
#[inline(never)]
fn no_such_qp() -> ! {
    panic!("a QP's key has outlived it")
}

impl std::ops::Index<QpKey> for Qps {
    type Output = RuQp;

    #[inline]
    fn index(&self, key: QpKey) -> &RuQp {
        self.all.get(key.0 as usize).unwrap_or_else(|| no_such_qp())
    }
}

impl std::ops::IndexMut<QpKey> for Qps {
    #[inline]
    fn index_mut(&mut self, key: QpKey) -> &mut RuQp {
        self.all.get_mut(key.0 as usize).unwrap_or_else(|| no_such_qp())
    }
}
