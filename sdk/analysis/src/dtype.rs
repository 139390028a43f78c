//! The floating-point types that times are predicted for.

use candle_meter_input::named;

named! {
    /// A floating-point type. `tf32` is stored as `f32`, and multiplied on tensor cores.
    pub enum Dtype: "dtype" {
        F32 = "f32" | "fp32" | "float32" | "float" | "torch.float32",
        Tf32 = "tf32",
        F16 = "f16" | "fp16" | "float16" | "half" | "torch.float16",
        Bf16 = "bf16" | "bfloat16" | "torch.bfloat16",
        F64 = "f64" | "fp64" | "float64" | "double" | "torch.float64",
    }
}

impl Dtype {
    /// The size of one element.
    pub fn bytes(self) -> f64 {
        match self {
            Self::F16 | Self::Bf16 => 2.0,
            Self::F32 | Self::Tf32 => 4.0,
            Self::F64 => 8.0,
        }
    }

    /// candle's name for the type that stores it.
    pub fn candle_name(self) -> &'static str {
        match self {
            Self::F32 | Self::Tf32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F64 => "f64",
        }
    }

    /// The type in which long sums are accumulated.
    pub fn widened(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            wide => wide,
        }
    }
}
