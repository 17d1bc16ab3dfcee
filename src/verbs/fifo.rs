//! A queue that grows only when it is told to. It is a `VecDeque` with a third of the instructions.

use std::collections::TryReserveError;

/// A place is first used after all lower ones, so memory is touched only as it is needed.
#[derive(Debug, Default)]
pub struct Fifo<T> {
    places: Vec<T>,
    mask: usize,
    head: usize,
    tail: usize,
}

impl<T: Copy + Default> Fifo<T> {
    pub fn with_capacity(capacity: usize) -> Result<Self, TryReserveError> {
        let (mut places, size) = (Vec::new(), capacity.next_power_of_two());
        places.try_reserve_exact(size)?;
        Ok(Self { places, mask: size - 1, head: 0, tail: 0 })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    #[inline(always)]
    pub fn make_room(&mut self) {
        if self.len() > self.mask {
            self.refill(None);
        }
    }

    /// Starts again at the first place, with `first` ahead of the others and room for it.
    #[cold]
    fn refill(&mut self, first: Option<T>) {
        let rest: Vec<_> = std::iter::from_fn(|| self.pop()).collect();
        (self.mask, self.head, self.tail) =
            (self.mask.max((rest.len() + 1).next_power_of_two() - 1), 0, 0);
        first.into_iter().chain(rest).for_each(|value| self.push(value));
    }

    /// The caller has checked that there is room.
    #[inline(always)]
    pub fn push(&mut self, value: T) {
        let place = match self.places.get_mut(self.tail & self.mask) {
            Some(place) => place,
            None => Self::add_place(&mut self.places),
        };
        *place = value;
        self.tail += 1;
    }

    #[cold]
    fn add_place(places: &mut Vec<T>) -> &mut T {
        places.push(T::default());
        places.last_mut().expect("it has just been added")
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.places.get(self.head & self.mask).filter(|_| !self.is_empty())
    }

    /// The last is number 1. There must be that many.
    #[inline(always)]
    pub fn nth_last(&self, number: usize) -> Option<&T> {
        self.places.get((self.tail - number) & self.mask)
    }

    #[inline(always)]
    pub fn nth_last_mut(&mut self, number: usize) -> Option<&mut T> {
        self.places.get_mut((self.tail - number) & self.mask)
    }

    /// Removes what `front` has given.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.head += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.front().copied().inspect(|_| self.advance())
    }

    /// Undoes a `pop`, even if the queue has been filled since.
    pub fn put_back(&mut self, value: T) {
        if self.head == 0 || self.len() > self.mask {
            return self.refill(Some(value));
        }
        self.head -= 1;
        self.places[self.head & self.mask] = value;
    }

    /// Moves all of `other` to its end.
    pub fn append(&mut self, other: &mut Self) {
        std::iter::from_fn(|| other.pop()).for_each(|value| self.push(value));
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for _ in 0..self.len() {
            self.pop().filter(&mut keep).inspect(|&value| self.push(value));
        }
    }

    pub fn clear(&mut self) {
        self.head = self.tail;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::VecDeque;

    proptest! {
        #[test]
        fn it_behaves_like_a_deque(capacity in 1..9usize, steps: Vec<(u8, u32)>) {
            let (mut fifo, mut model) = (Fifo::with_capacity(capacity).unwrap(), VecDeque::new());
            for (step, value) in steps {
                match step % 8 {
                    0..4 if model.len() < capacity => _ = (fifo.push(value), model.push_back(value)),
                    4 => _ = (fifo.put_back(value), model.push_front(value)),
                    6 => _ = (fifo.make_room(), fifo.push(value), model.push_back(value)),
                    5 => _ = (fifo.retain(|it| it % 3 != 0), model.retain(|it| it % 3 != 0)),
                    _ => prop_assert_eq!(fifo.pop(), model.pop_front()),
                }
                prop_assert_eq!((fifo.len(), fifo.front()), (model.len(), model.front()));
                prop_assert!(model.is_empty() || fifo.nth_last(1) == model.back());
            }
        }
    }
}
