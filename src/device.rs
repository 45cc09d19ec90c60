//! Devices: where a tensor's memory is, and whether the host can access it.

use std::fmt;

use crate::ffi::DLDevice;

/// A device type and an ordinal. Unknown types pass through.
///
/// # Examples
///
/// ```
/// use dlbridge::{Device, MemoryKind};
///
/// let gpu = Device::CUDA.with_id(1);
/// assert_eq!(gpu.to_string(), "cuda:1");
/// assert_eq!(gpu.memory_kind(), MemoryKind::Device);
/// assert!(Device::CUDA_HOST.is_host_accessible());
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device(DLDevice);

/// The kind of memory of a [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host,
    /// Host memory that an accelerator can also access.
    PinnedHost,
    /// Memory that migrates between the host and an accelerator.
    Managed,
    /// Memory that only an accelerator can access, or of an unknown kind.
    Device,
}

macro_rules! devices {
    ($($constant:ident = $code:literal, $name:literal, $kind:ident, $address:literal;)*) => {
        impl Device {
            $(
                #[doc = concat!("`", $name, "`, with ordinal 0.")]
                pub const $constant: Self = Self::new($code, 0);
            )*

            #[inline]
            const fn properties(self) -> (Option<&'static str>, MemoryKind, bool) {
                match self.0.device_type {
                    $($code => (Some($name), MemoryKind::$kind, $address),)*
                    _ => (None, MemoryKind::Device, false),
                }
            }
        }
    };
}

// The last column says whether `data` is an address rather than an opaque handle.
devices! {
    CPU = 1, "cpu", Host, true;
    CUDA = 2, "cuda", Device, true;
    CUDA_HOST = 3, "cuda_host", PinnedHost, true;
    OPENCL = 4, "opencl", Device, false;
    VULKAN = 7, "vulkan", Device, false;
    METAL = 8, "metal", Device, false;
    VPI = 9, "vpi", Device, false;
    ROCM = 10, "rocm", Device, true;
    ROCM_HOST = 11, "rocm_host", PinnedHost, true;
    EXT_DEV = 12, "ext_dev", Device, false;
    CUDA_MANAGED = 13, "cuda_managed", Managed, true;
    ONEAPI = 14, "oneapi", Device, false;
    WEBGPU = 15, "webgpu", Device, false;
    HEXAGON = 16, "hexagon", Device, false;
    MAIA = 17, "maia", Device, false;
    TRAINIUM = 18, "trainium", Device, false;
    TPU = 19, "tpu", Device, false;
    TPU_HOST = 20, "tpu_host", PinnedHost, true;
    ASCEND = 21, "ascend", Device, false;
}

impl Device {
    /// A device from DLPack's two fields.
    pub const fn new(code: i32, id: i32) -> Self {
        Self(DLDevice { device_type: code, device_id: id })
    }

    /// The device of the same type with another ordinal.
    pub const fn with_id(self, id: i32) -> Self {
        Self::new(self.code(), id)
    }

    /// DLPack's device type.
    pub const fn code(self) -> i32 {
        self.0.device_type
    }

    /// The ordinal.
    pub const fn id(self) -> i32 {
        self.0.device_id
    }

    /// The kind of memory.
    #[inline]
    pub const fn memory_kind(self) -> MemoryKind {
        self.properties().1
    }

    /// Whether the host can address this memory.
    #[inline]
    pub const fn is_host_accessible(self) -> bool {
        !matches!(self.memory_kind(), MemoryKind::Device)
    }

    /// Whether the two have the same type, whatever their ordinals.
    #[inline]
    pub(crate) const fn is(self, other: Self) -> bool {
        self.code() == other.code()
    }

    /// Whether work on this memory is ordered by CUDA streams.
    #[inline]
    pub(crate) const fn has_cuda_streams(self) -> bool {
        self.is(Self::CUDA) || self.is(Self::CUDA_MANAGED)
    }

    /// Whether a byte offset may be added to this device's pointers.
    #[inline]
    pub(crate) const fn has_addresses(self) -> bool {
        self.properties().2
    }
}

impl From<DLDevice> for Device {
    #[inline]
    fn from(raw: DLDevice) -> Self {
        Self(raw)
    }
}

impl From<Device> for DLDevice {
    #[inline]
    fn from(device: Device) -> Self {
        device.0
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.properties().0 {
            Some(name) if self.is_host_accessible() && self.id() == 0 => f.pad(name),
            Some(name) => f.pad(&format!("{name}:{}", self.id())),
            None => f.pad(&format!("device(type {}):{}", self.code(), self.id())),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
