//! The uverbs device's ioctl: the few requests that libibverbs sends around the provider.

use crate::abi::sys::*;
use crate::abi::{Context, gids};
use crate::host::{Result, ensure, error};

/// A method call, as `struct ib_uverbs_ioctl_hdr` and the attributes behind it.
pub struct Request<'a> {
    /// `None` unless the object is the device.
    method: Option<u32>,
    attributes: &'a [ib_uverbs_attr],
}

impl Request<'_> {
    /// # Safety
    /// The request is null or complete, and each output attribute points to its `len` bytes.
    pub unsafe fn new(header: *const ib_uverbs_ioctl_hdr) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(fixed) = header.as_ref() else {
                return Self { method: None, attributes: &[] };
            };
            let is_device = u32::from(fixed.object_id) == UVERBS_OBJECT_DEVICE;
            let attributes =
                std::slice::from_raw_parts(header.add(1).cast(), fixed.num_attrs.into());
            Self { method: is_device.then_some(fixed.method_id.into()), attributes }
        }
    }

    /// What the program called, for messages.
    pub fn verb(&self) -> &'static str {
        match self.method {
            Some(UVERBS_METHOD_QUERY_GID_ENTRY) => "ibv_query_gid",
            Some(UVERBS_METHOD_QUERY_GID_TABLE) => "ibv_query_gid_table",
            _ if self.creates_channel() => "ibv_create_comp_channel",
            _ => "ioctl",
        }
    }

    fn creates_channel(&self) -> bool {
        let command = || self.number(UVERBS_ATTR_WRITE_CMD).ok();
        self.method == Some(UVERBS_METHOD_INVOKE_WRITE)
            && command() == Some(IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL.into())
    }

    fn attribute(&self, id: u32) -> Result<&ib_uverbs_attr> {
        let found = self.attributes.iter().find(|attribute| u32::from(attribute.attr_id) == id);
        found.ok_or_else(|| error!(EINVAL, "attribute {id} is missing"))
    }

    /// An input small enough to lie in the attribute itself.
    fn number(&self, id: u32) -> Result<u64> {
        let attribute = self.attribute(id)?;
        let [a, b, c, d, ..] = data_of(attribute).to_ne_bytes();
        Ok(if attribute.len == 4 {
            u32::from_ne_bytes([a, b, c, d]).into()
        } else {
            data_of(attribute)
        })
    }

    /// Writes `values` to an output, one every `stride` bytes, and zeroes the rest of each.
    fn reply<T: Copy>(&self, id: u32, values: &[T], stride: usize) -> Result<()> {
        let attribute = self.attribute(id)?;
        let (data, len) = (data_of(attribute), attribute.len);
        let needed = values.len().saturating_mul(stride);
        ensure!(needed <= len.into(), EINVAL, "the answer needs {needed} bytes and has {len}");
        ensure!(data != 0 || needed == 0, EFAULT, "the place for the answer is NULL");
        for (index, value) in values.iter().enumerate() {
            // SAFETY: the output has room for `needed` bytes, as `new` was promised.
            unsafe {
                let place = (data as *mut u8).add(index * stride);
                place.write_bytes(0, stride);
                place.copy_from((&raw const *value).cast(), stride.min(size_of::<T>()));
            }
        }
        Ok(())
    }

    fn reply_one<T: Copy>(&self, id: u32, value: T) -> Result<()> {
        self.reply(id, &[value], self.attribute(id)?.len.into())
    }
}

fn data_of(attribute: &ib_uverbs_attr) -> u64 {
    // SAFETY: both members of the union are 64-bit integers.
    unsafe { attribute.__bindgen_anon_1.data }
}

pub fn answer(context: &Context, request: &Request) -> Result<()> {
    match request.method {
        Some(UVERBS_METHOD_QUERY_GID_ENTRY) => query_gid_entry(context, request),
        Some(UVERBS_METHOD_QUERY_GID_TABLE) => query_gid_table(context, request),
        _ if request.creates_channel() => {
            let fd = context.create_channel()? as u32;
            request.reply_one(UVERBS_ATTR_CORE_OUT, ib_uverbs_create_comp_channel_resp { fd })
        }
        // Not ENOTTY or EPROTONOSUPPORT, after which libibverbs would `write` its requests.
        _ => Err(error!(EOPNOTSUPP, "the device does not answer this method").expected()),
    }
}

fn query_gid_entry(context: &Context, request: &Request) -> Result<()> {
    no_flags(request.number(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)?)?;
    context.adapter().check_port(request.number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)? as u32)?;
    let index = request.number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
    // Programs walk the table until it fails, so neither failure is a surprise.
    match gids::entries(context.adapter())
        .into_iter()
        .find(|entry| u64::from(entry.gid_index) == index)
    {
        Some(entry) => request.reply_one(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, entry),
        None if index < context.info().profile.gid_table_len() as u64 => {
            Err(error!(ENODATA, "entry {index} is empty").expected())
        }
        None => Err(error!(EINVAL, "index {index} is past the end of the table").expected()),
    }
}

fn query_gid_table(context: &Context, request: &Request) -> Result<()> {
    no_flags(request.number(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)?)?;
    let stride = request.number(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
    ensure!(stride != 0, EINVAL, "the size of an entry is 0");
    let entries = gids::entries(context.adapter());
    request.reply(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &entries, stride)?;
    request.reply_one(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, entries.len() as u64)
}

fn no_flags(flags: u64) -> Result<()> {
    ensure!(flags == 0, EINVAL, "flags is {flags:#x} and must be 0");
    Ok(())
}
