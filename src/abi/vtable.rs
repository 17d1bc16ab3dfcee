//! The layout of `verbs_context_ops`, libibverbs' private table of provider functions.
//!
//! Its slots are in alphabetical order, so a new one moves the rest, and the private ABI number has
//! not always changed with it. We therefore measure the layout instead of trusting that number.

use super::sys::ibv_context_ops;

/// Every slot of the newest release, in order.
const SLOTS: &str = "
    advise_mr alloc_buf alloc_dm alloc_dmah alloc_mw alloc_null_mr alloc_parent_domain alloc_pd
    alloc_td async_event attach_counters_point_flow attach_mcast bind_mw close_xrcd cq_event
    create_ah create_comp_cntr create_counters create_cq create_cq_ex create_flow
    create_flow_action_esp create_qp create_qp_ex create_rwq_ind_table create_srq create_srq_ex
    create_wq dealloc_dmah dealloc_mw dealloc_pd dealloc_td dereg_mr destroy_ah destroy_comp_cntr
    destroy_counters destroy_cq destroy_flow destroy_flow_action destroy_qp destroy_rwq_ind_table
    destroy_srq destroy_wq detach_mcast dm_export_dmabuf_fd free_buf free_context free_dm
    get_srq_num import_dm import_mr import_pd inc_comp_cntr inc_err_comp_cntr modify_cq
    modify_flow_action_esp modify_qp modify_qp_rate_limit modify_srq modify_wq open_qp open_xrcd
    poll_cq post_recv post_send post_srq_ops post_srq_recv qp_attach_comp_cntr
    query_comp_cntr_caps query_device_ex query_ece query_port query_port_speed query_qp
    query_qp_data_in_order query_rt_values query_srq read_comp_cntr read_counters
    read_err_comp_cntr reg_dm_mr reg_dmabuf_mr reg_mr reg_mr_ex req_notify_cq rereg_mr resize_cq
    set_comp_cntr set_ece set_err_comp_cntr unimport_dm unimport_mr unimport_pd
";

/// The releases that changed the layout, and the slots that each added.
const CHANGES: [(u32, &[&str]); 5] = [
    (36, &[]),
    (59, &["alloc_dmah", "dealloc_dmah", "reg_mr_ex"]),
    (62, &["dm_export_dmabuf_fd", "query_port_speed"]),
    (64, &["alloc_buf", "free_buf"]),
    (
        65,
        &[
            "create_comp_cntr",
            "destroy_comp_cntr",
            "inc_comp_cntr",
            "inc_err_comp_cntr",
            "qp_attach_comp_cntr",
            "query_comp_cntr_caps",
            "read_comp_cntr",
            "read_err_comp_cntr",
            "set_comp_cntr",
            "set_err_comp_cntr",
        ],
    ),
];

/// Longer than any release's table, so that libibverbs never reads past ours.
pub type Table = [usize; 256];

/// A table whose every slot holds its own position, counted from one.
pub fn markers() -> Table {
    std::array::from_fn(|index| index + 1)
}

/// A layout, named by the first release that had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout(pub u32);

impl Layout {
    /// Recognises the layout from where `verbs_set_ops` put the [`markers`] in a public context.
    ///
    /// The slots that show there are spread over the whole table, so that one added anywhere
    /// before the last that we fill moves at least one of them.
    pub fn recognise(ops: &ibv_context_ops) -> Option<Self> {
        macro_rules! seen {
            ($($field:ident),+) => {
                [$((stringify!($field), ops.$field.map(|marker| marker as usize))),+]
            };
        }
        let seen = seen!(
            alloc_mw,
            _compat_alloc_pd,
            _compat_async_event,
            _compat_attach_mcast,
            bind_mw,
            _compat_cq_event,
            _compat_create_ah,
            _compat_create_cq,
            _compat_create_qp,
            _compat_create_srq,
            dealloc_mw,
            _compat_dereg_mr,
            _compat_destroy_cq,
            _compat_destroy_qp,
            _compat_destroy_srq,
            _compat_detach_mcast,
            _compat_modify_qp,
            _compat_modify_srq,
            poll_cq,
            post_send,
            post_srq_recv,
            _compat_query_qp,
            _compat_query_srq,
            _compat_reg_mr,
            req_notify_cq,
            _compat_rereg_mr,
            _compat_resize_cq
        );
        CHANGES.into_iter().map(|(release, _)| Self(release)).find(|layout| {
            seen.iter().all(|&(field, marker)| {
                layout.position(field.trim_start_matches("_compat_")).map(|at| at + 1) == marker
            })
        })
    }

    /// Places each function in its slot. One that this release has no slot for is left out.
    pub fn table(self, functions: &[(&str, *const ())]) -> Table {
        let mut table: Table = std::array::from_fn(|_| 0);
        for &(name, function) in functions {
            debug_assert!(SLOTS.split_whitespace().any(|slot| slot == name), "no slot is {name}");
            if let Some(position) = self.position(name) {
                table[position] = function as usize;
            }
        }
        table
    }

    fn position(self, name: &str) -> Option<usize> {
        self.slots().position(|slot| slot == name)
    }

    fn slots(self) -> impl Iterator<Item = &'static str> {
        SLOTS.split_whitespace().filter(move |slot| {
            !CHANGES.iter().any(|(release, added)| *release > self.0 && added.contains(slot))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_those_of_the_releases() {
        let lengths = CHANGES.map(|(release, _)| Layout(release).slots().count());
        assert_eq!(lengths, [76, 79, 81, 83, 93]);
        assert_eq!(Layout(36).position("poll_cq"), Some(53));
        assert_eq!(Layout(65).position("poll_cq"), Some(62));
    }

    #[test]
    fn an_unknown_layout_is_not_recognised() {
        assert_eq!(Layout::recognise(&ibv_context_ops::default()), None);
    }
}
