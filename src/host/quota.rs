//! A limit that holds across the processes on one address, at a few descriptors for each process.
//!
//! A process takes a numbered account and publishes its count there in binary, as one claim for
//! each bit that is set. The total is the sum over all accounts, so a killed process gives its
//! share back.

use super::claim::{AnyClaim, Claims};
use super::tuning::{FORCED_YIELD, QUOTA_LOCK_WAIT};
use super::{clock, fd};
use crate::wire::Slot;
use std::io;
use std::sync::Arc;

const BITS: usize = 11;

#[derive(Debug)]
pub struct Quota {
    claims: Arc<dyn Claims>,
    name: String,
    count: u32,
    bits: [Option<AnyClaim>; BITS],
    account: Option<(usize, AnyClaim)>,
}

impl Quota {
    pub const HIGHEST_LIMIT: u32 = (1 << BITS) - 1;

    pub fn new(claims: Arc<dyn Claims>, name: String) -> Self {
        Self { claims, name, count: 0, bits: Default::default(), account: None }
    }

    /// Takes one unit, unless all processes together have `limit` already.
    pub fn take(&mut self, limit: u32) -> io::Result<bool> {
        let _lock = self.lock()?;
        if self.count + self.held_by_others()? >= limit.min(Self::HIGHEST_LIMIT) {
            return Ok(false);
        }
        if self.account.is_none() {
            let open = |number| self.claims.take(&self.account_name(number)).transpose();
            let Some((number, claim)) = (0..Slot::COUNT).find_map(|n| Some((n, open(n)?))) else {
                return Ok(false);
            };
            self.account = Some((number, claim?));
        }
        self.publish(self.count + 1)?;
        self.count += 1;
        Ok(true)
    }

    pub fn give_back(&mut self) {
        let _lock = self.lock();
        self.count -= 1;
        // Out of descriptors, we overstate our count until its next change.
        let _ = self.publish(self.count);
        if self.count == 0 {
            self.account = None;
        }
    }

    fn account_name(&self, number: usize) -> String {
        format!("{}/{number}", self.name)
    }

    fn bit_name(&self, account: usize, bit: usize) -> String {
        format!("{}/{account}/{bit}", self.name)
    }

    fn lock(&self) -> io::Result<Option<AnyClaim>> {
        let deadline = clock::now() + QUOTA_LOCK_WAIT;
        loop {
            let lock = self.claims.take(&format!("{}/lock", self.name))?;
            if lock.is_some() || clock::now() >= deadline {
                return Ok(lock);
            }
            fd::sleep(FORCED_YIELD);
        }
    }

    fn held_by_others(&self) -> io::Result<u32> {
        let is_held = self.claims.prober()?;
        let ours = self.account.as_ref().map(|&(number, _)| number);
        let count = |account| -> u32 {
            let set = (0..BITS).filter(|&bit| is_held(&self.bit_name(account, bit)));
            set.map(|bit| 1 << bit).sum()
        };
        let is_another = |&n: &usize| Some(n) != ours && is_held(&self.account_name(n));
        Ok((0..Slot::COUNT).filter(is_another).map(count).sum())
    }

    fn publish(&mut self, count: u32) -> io::Result<()> {
        let Some((account, _)) = self.account else { return Ok(()) };
        for bit in (0..BITS).filter(|bit| count >> bit & 1 == 1) {
            if self.bits[bit].is_none() {
                self.bits[bit] = self.claims.take(&self.bit_name(account, bit))?;
            }
        }
        for bit in (0..BITS).filter(|bit| count >> bit & 1 == 0) {
            self.bits[bit] = None;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holders_share_the_limit_and_a_vanished_one_frees_its_part() {
        let name = format!("ferrule/test/{}", crate::host::random());
        let new = || Quota::new(Arc::new(crate::host::claim::Kernel), name.clone());
        let (mut first, mut second) = (new(), new());
        let fill = |quota: &mut Quota| (0..100).take_while(|_| quota.take(21).unwrap()).count();

        (0..16).for_each(|_| assert!(first.take(21).unwrap()));
        assert_eq!((fill(&mut second), fill(&mut first)), (5, 0));
        first.give_back();
        assert_eq!(fill(&mut second), 1);
        drop(first);
        assert_eq!(fill(&mut second), 15);
    }
}
