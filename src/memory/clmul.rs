//! Copying bytes and folding them for a CRC in one loop, by carry-less multiplication.
//!
//! To a CRC, 16 bytes are a polynomial. Multiplied by a power of x and added to 16 bytes further on, they
//! leave the CRC as it was. So a span *folds* to a *remainder*: 16 bytes that, behind zeros, stand for all of it.
//! See Gopal and others, "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ Instruction".

use crate::wire::MAX_PAYLOAD;
use crate::wire::crc::{Crc, X};

/// Spans are folded in multiples of this: four of the widest vectors, and the least MTU.
pub const BLOCK: usize = 256;
const REMAINDER: usize = size_of::<u128>();

/// Entry n has the factors that move the two halves of a remainder on by n + 1 times its length.
pub struct Factors([[u64; 2]; MAX_PAYLOAD / REMAINDER]);

impl Factors {
    pub fn of(crc: Crc) -> &'static Self {
        static IEEE: Factors = Factors::new(Crc::Ieee);
        static CASTAGNOLI: Factors = Factors::new(Crc::Castagnoli);
        match crc {
            Crc::Ieee => &IEEE,
            Crc::Castagnoli => &CASTAGNOLI,
        }
    }

    const fn new(crc: Crc) -> Self {
        /// A product of two words, read as a remainder, has gained this power of x.
        const GAIN: usize = 33;
        let mut table = [[0; 2]; MAX_PAYLOAD / REMAINDER];
        let mut n = 0;
        while n < table.len() {
            let bits = 8 * REMAINDER * (n + 1);
            table[n] = [crc.power(X, bits + 64 - GAIN) as u64, crc.power(X, bits - GAIN) as u64];
            n += 1;
        }
        Self(table)
    }

    #[inline(always)]
    fn for_distance(&self, bytes: usize) -> [u64; 2] {
        self.0[bytes / REMAINDER - 1]
    }
}

/// The code for one width of vector. Having it shows that the processor can run it.
#[derive(Clone, Copy, Debug)]
pub struct Folder {
    copy: unsafe fn(&Factors, *const u8, *mut u8, usize) -> u128,
    advance: unsafe fn(u128, [u64; 2]) -> u128,
}

impl Folder {
    /// The widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        return x86::available();
        #[cfg(not(target_arch = "x86_64"))]
        return std::iter::empty();
    }

    /// Copies `len` bytes, which are one or more blocks, and returns their remainder.
    ///
    /// # Safety
    /// So many can be read at `from` and written at `to`.
    #[inline]
    pub unsafe fn copy(self, factors: &Factors, from: *const u8, to: *mut u8, len: usize) -> u128 {
        assert!(len > 0 && len.is_multiple_of(BLOCK));
        // SAFETY: the caller vouches for the memory, and `available` for the processor.
        unsafe { (self.copy)(factors, from, to, len) }
    }

    /// Like [`Crc::append`], for the `len` bytes that left `remainder`.
    #[inline]
    pub fn append(self, crc: Crc, value: u32, remainder: u128, len: usize) -> u32 {
        // A CRC is the inverse of a register, which is added to the next four bytes.
        let factors = Factors::of(crc).for_distance(len - REMAINDER);
        // SAFETY: `available` has checked the processor.
        let before = unsafe { (self.advance)(u128::from(!value), factors) };
        crc.append(!0, &(before ^ remainder).to_le_bytes())
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Factors, Folder, REMAINDER};
    use std::arch::x86_64::*;
    use std::array;
    use std::sync::atomic::{Ordering, compiler_fence};
    use zerocopy::transmute;

    pub fn available() -> impl Iterator<Item = Folder> {
        let has_narrow = is_x86_feature_detected!("pclmulqdq");
        let has_wide = has_narrow && is_x86_feature_detected!("vpclmulqdq");
        [
            (has_wide && is_x86_feature_detected!("avx512f"), Folder { copy: copy_512, advance }),
            (has_wide && is_x86_feature_detected!("avx2"), Folder { copy: copy_256, advance }),
            (has_narrow, Folder { copy: copy_128, advance }),
        ]
        .into_iter()
        .filter_map(|(is_available, folder)| is_available.then_some(folder))
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn advance(remainder: u128, factors: [u64; 2]) -> u128 {
        let (value, factors) = (transmute!(remainder), transmute!(factors));
        let low = _mm_clmulepi64_si128::<0x00>(value, factors);
        transmute!(_mm_xor_si128(low, _mm_clmulepi64_si128::<0x11>(value, factors)))
    }

    /// Defines [`Folder::copy`] for a type of vector, which holds one or more remainders side by side.
    macro_rules! copy {
        ($name:ident, $features:literal, $vector:ty, $multiply:ident, $add:ident) => {
            #[target_feature(enable = $features)]
            unsafe fn $name(factors: &Factors, from: *const u8, to: *mut u8, len: usize) -> u128 {
                const WIDTH: usize = size_of::<$vector>();
                const LANES: usize = WIDTH / REMAINDER;
                let fold = |sum: $vector, distance: usize, next: $vector| {
                    let factors = transmute!([factors.for_distance(distance); LANES]);
                    $add(
                        $add(next, $multiply::<0x00>(sum, factors)),
                        $multiply::<0x11>(sum, factors),
                    )
                };
                // Four at a time, because a product takes several cycles.
                let copy = |offset: usize| {
                    // SAFETY: `len` is a multiple of the step, so both spans have these bytes.
                    unsafe {
                        let data = from.add(offset).cast::<[$vector; 4]>().read_unaligned();
                        // The source may change, so it must not be read again for the fold.
                        compiler_fence(Ordering::SeqCst);
                        to.add(offset).cast::<[$vector; 4]>().write_unaligned(data);
                        data
                    }
                };
                let mut sums = copy(0);
                for offset in (4 * WIDTH..len).step_by(4 * WIDTH) {
                    let data = copy(offset);
                    sums = array::from_fn(|n| fold(sums[n], 4 * WIDTH, data[n]));
                }
                let sum = (0..3).fold(sums[3], |sum, n| fold(sums[n], (3 - n) * WIDTH, sum));
                let lanes: [u128; LANES] = transmute!(sum);
                let factors = factors.for_distance(REMAINDER);
                lanes[1..].iter().fold(lanes[0], |sum, next| advance(sum, factors) ^ next)
            }
        };
    }

    copy!(copy_128, "pclmulqdq", __m128i, _mm_clmulepi64_si128, _mm_xor_si128);
    copy!(copy_256, "avx2,vpclmulqdq", __m256i, _mm256_clmulepi64_epi128, _mm256_xor_si256);
    copy!(copy_512, "avx512f,vpclmulqdq", __m512i, _mm512_clmulepi64_epi128, _mm512_xor_si512);
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn every_width_copies_and_agrees_with_the_libraries() {
        let mut random = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..MAX_PAYLOAD + 64).map(|_| random.u8(..)).collect();
        let folders: Vec<_> = Folder::available().collect();
        assert_eq!(folders.is_empty(), !is_x86_feature_detected!("pclmulqdq"));
        for (folder, crc) in folders.iter().flat_map(|f| [(f, Crc::Ieee), (f, Crc::Castagnoli)]) {
            for len in (BLOCK..=MAX_PAYLOAD).step_by(BLOCK) {
                let (data, at) = (&source[random.usize(..64)..][..len], random.usize(..64));
                let (mut copy, mut expected) = (vec![0; source.len()], vec![0; source.len()]);
                expected[at..at + len].copy_from_slice(data);
                // SAFETY: both slices have `len` bytes.
                let remainder = unsafe {
                    folder.copy(Factors::of(crc), data.as_ptr(), copy[at..].as_mut_ptr(), len)
                };
                assert_eq!(copy, expected);
                let value = random.u32(..);
                assert_eq!(folder.append(crc, value, remainder, len), crc.append(value, data));
            }
        }
    }
}
