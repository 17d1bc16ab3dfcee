//! The faults that a user asks for, and how they are written.

use super::values::list;
use std::ops::RangeInclusive;
use std::time::Duration;

/// What happens to the packets that a process sends. Each rate is from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults {
    pub drop: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub corrupt: f64,
    pub ecn: f64,
    pub delay: Option<RangeInclusive<Duration>>,
}

impl Faults {
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    /// A seed for a user who gave none.
    pub fn fresh_seed() -> u64 {
        Self::seed_from(crate::host::random())
    }

    /// It is short enough to type.
    pub fn seed_from(random: u64) -> u64 {
        random % 1_000_000
    }
}

/// Calls of one verb that are to fail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedCalls {
    pub verb: &'static str,
    /// Counted from 1.
    pub calls: RangeInclusive<u64>,
    pub errno: i32,
}

/// The verbs that reach Ferrule once for each call, and can tell their caller of a failure.
pub const FAILABLE_VERBS: &str = "\
    ibv_advise_mr ibv_alloc_dm ibv_alloc_job ibv_alloc_mw ibv_alloc_null_mr \
    ibv_alloc_parent_domain ibv_alloc_pd ibv_alloc_td ibv_attach_mcast ibv_attach_mr ibv_bind_mw \
    ibv_close_xrcd ibv_create_ah ibv_create_ah_ex ibv_create_comp_channel ibv_create_cq \
    ibv_create_cq_ex ibv_create_jkey ibv_create_qp ibv_create_qp_ex ibv_create_srq \
    ibv_create_srq_ex ibv_dealloc_job ibv_dealloc_mw ibv_dealloc_pd ibv_dealloc_td ibv_dereg_mr \
    ibv_destroy_ah ibv_destroy_cq ibv_destroy_jkey ibv_destroy_qp ibv_destroy_srq \
    ibv_detach_mcast ibv_detach_mr ibv_export_job ibv_free_dm ibv_import_job ibv_insert_addr \
    ibv_memcpy_from_dm ibv_memcpy_to_dm ibv_modify_qp ibv_modify_srq ibv_open_device ibv_open_qp \
    ibv_open_xrcd ibv_poll_cq ibv_post_recv ibv_post_recv64 ibv_post_send ibv_post_srq_recv \
    ibv_query_addr ibv_query_device ibv_query_job ibv_query_port ibv_query_qp \
    ibv_query_qp_semantics ibv_query_srq ibv_reg_dm_mr ibv_reg_mr ibv_reg_mr_ex ibv_remove_addr \
    ibv_req_notify_cq ibv_rereg_mr ibv_resize_cq ibv_wr_complete rdma_accept rdma_connect \
    rdma_disconnect rdma_join_multicast rdma_listen rdma_reject rdma_resolve_addr \
    rdma_resolve_route";

macro_rules! named {
    ($($errno:ident)+) => { &[$((stringify!($errno), libc::$errno),)+] };
}

const ERRNOS: &[(&str, i32)] = named! {
    E2BIG EACCES EADDRINUSE EADDRNOTAVAIL EAGAIN EBADF EBUSY ECONNREFUSED ECONNRESET EEXIST EFAULT
    EHOSTUNREACH EINTR EINVAL EIO EMFILE EMSGSIZE ENETDOWN ENETUNREACH ENFILE ENOBUFS ENODATA ENODEV
    ENOENT ENOMEM ENOSPC ENOSYS ENOTSUP EOPNOTSUPP EOVERFLOW EPERM EPROTONOSUPPORT ERANGE ETIMEDOUT
};

pub fn rate(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let rate = number.trim().parse::<f64>().ok().map(|number| number / whole);
    rate.filter(|rate| (0.0..=1.0).contains(rate))
        .ok_or_else(|| "a share from 0 to 1 or from 0% to 100%, as in 0.05 or 5%".into())
}

pub fn seed(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| "a whole number".into())
}

pub fn delay(text: &str) -> Result<Option<RangeInclusive<Duration>>, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    match (time(least), time(most)) {
        (Some(least), Some(most)) if least <= most => Ok((!most.is_zero()).then_some(least..=most)),
        _ => Err("a time of up to 60s or a range, as in 200us, 5ms or 1ms-10ms".into()),
    }
}

fn time(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().parse().ok()?;
    let seconds = match &*unit.trim().to_lowercase() {
        "us" | "µs" => number / 1e6,
        "ms" => number / 1e3,
        "s" => number,
        "" if number == 0.0 => 0.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds <= 60.0)
}

pub fn failed_calls(text: &str) -> Result<Vec<FailedCalls>, String> {
    let tight: Vec<_> = text.split(':').map(str::trim).collect();
    list(&tight.join(":")).map(failed_call).collect()
}

fn failed_call(item: &str) -> Result<FailedCalls, String> {
    const FORM: &str = "VERB:N:ERRNO, as in ibv_reg_mr:3:ENOMEM, or N+ for every call from the Nth";
    let [verb, calls, errno] = item.split(':').collect::<Vec<_>>()[..] else {
        return Err(FORM.into());
    };
    let verb = verb.to_lowercase();
    let distance = |known: &&str| strsim::damerau_levenshtein(known, &verb);
    let nearest = FAILABLE_VERBS.split(' ').min_by_key(distance).unwrap_or_default();
    if nearest != verb {
        return Err(format!("a verb that can fail, such as {nearest}"));
    }
    let (first, onwards) = calls.strip_suffix('+').map_or((calls, false), |first| (first, true));
    let first = first.parse().ok().filter(|&first| first > 0).ok_or(FORM)?;
    let by_name = ERRNOS.iter().find(|(name, _)| name.eq_ignore_ascii_case(errno));
    let by_number = || errno.parse().ok().filter(|number| (1..4096).contains(number));
    let errno = by_name.map(|&(_, number)| number).or_else(by_number);
    Ok(FailedCalls {
        verb: nearest,
        calls: first..=if onwards { u64::MAX } else { first },
        errno: errno.ok_or("an errno by its number or by a name such as ENOMEM, EINVAL or EIO")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_share_or_a_percentage() {
        for text in ["5%", "5 %", "0.05", ".05", "5e-2"] {
            assert_eq!(rate(text), Ok(0.05), "{text}");
        }
        for text in ["5", "101%", "-1%", "nan", "%", "5%%", "0,05"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_delay_has_a_unit() {
        let ms = Duration::from_millis;
        assert_eq!(delay("5 MS"), Ok(Some(ms(5)..=ms(5))));
        assert_eq!(delay("1000us - 0.5s"), Ok(Some(ms(1)..=ms(500))));
        assert_eq!(delay("0"), Ok(None));
        for text in ["5", "-5ms", "2ms-1ms", "61s", "ms", "1e400s"] {
            assert!(delay(text).is_err(), "{text}");
        }
    }

    #[test]
    fn failed_calls_name_a_verb_a_number_and_an_errno() {
        let expected = vec![
            FailedCalls { verb: "ibv_reg_mr", calls: 3..=3, errno: libc::ENOMEM },
            FailedCalls { verb: "ibv_post_send", calls: 10..=u64::MAX, errno: libc::EIO },
        ];
        assert_eq!(failed_calls("IBV_REG_MR : 3 : enomem, ibv_post_send:10+:5"), Ok(expected));
        assert!(failed_calls("ibv_regmr:1:EIO").unwrap_err().ends_with("such as ibv_reg_mr"));
        for text in ["ibv_reg_mr", "ibv_reg_mr:0:EIO", "ibv_reg_mr:1:0", "ibv_reg_mr:1:EWHAT"] {
            assert!(failed_calls(text).is_err(), "{text}");
        }
    }
}
