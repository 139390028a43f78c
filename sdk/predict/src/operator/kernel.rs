//! Gives the kernel that candle runs for an [`Operator`], in the shape in which the calibration times it.

use candle_meter_record::{Function, Kernel, KernelKind, Layout, Reduction, Stride};

use super::{Family, Operator};

/// The calibration's tensors have three dimensions, and its convolutions a 3 x 3 kernel on 16 x 16 pixels.
const RANK: usize = 3;
const TAPS: f64 = 9.0;
const PIXELS: f64 = 256.0;

impl Operator {
    /// `None` for PyTorch's fused operators, which have no backward pass in candle.
    pub(crate) fn kernel(&self) -> Option<Kernel> {
        use Family::*;
        let (sizes @ [b, m, k, n], size) = (self.sizes(), self.dtype.bytes());
        let elements = b * m * n;
        let map = |function| Kernel::map(function, elements, size);
        let strided = |stride, operands| {
            let layout = Layout {
                rank: RANK,
                width: n,
                stride,
            };
            Kernel::new(
                KernelKind::Map(Function::Binary, layout),
                elements,
                size,
                operands,
            )
        };
        let reduce = |is_sum, is_contiguous: bool| {
            let (length, dims) = if is_contiguous {
                (n, 1)
            } else {
                (b * m, RANK - 1)
            };
            let kind = KernelKind::Reduce(Reduction {
                is_sum,
                length,
                rank: RANK,
                dims,
                is_contiguous,
            });
            Kernel {
                written_bytes: elements / length * size,
                ..Kernel::new(kind, elements, size, 1.0)
            }
        };
        let product = |kind, k| Kernel::product(kind, [b, m, k, n], size);
        Some(match self.family {
            Softmax | LayerNorm => return None,
            Linear => product(KernelKind::Matmul([1.0, b * m, k, n]), k),
            Bmm => product(KernelKind::Matmul(sizes), k),
            Conv => product(
                KernelKind::Convolution([b * m / PIXELS, PIXELS, k, n]),
                k / TAPS,
            ),
            ConvTransposed => product(
                KernelKind::TransposedConvolution([TAPS, b * m, k / TAPS, n]),
                k / TAPS,
            ),
            Add | Mul | Div => map(Function::Binary),
            AddScalar | MulScalar | DivScalar => map(Function::Affine),
            Pow | PowScalar => map(Function::Pow),
            Relu => map(Function::Sign),
            Gelu => map(Function::Erf),
            Tanh => map(Function::Tanh),
            Exp => map(Function::Exp),
            Copy => map(Function::Copy),
            Random => map(Function::Random),
            Fill => Kernel::new(KernelKind::Fill, elements, size, 0.0),
            Gather => Kernel::new(KernelKind::Gather(n), elements, size, 1.0),
            Broadcast => strided(Stride::Zero, 1.0),
            Transposed => strided(Stride::Far, 2.0),
            SumRows => reduce(true, true),
            MaxRows => reduce(false, true),
            SumColumns => reduce(true, false),
            IndexAdd => Kernel {
                written_bytes: 0.0,
                ..Kernel::new(
                    KernelKind::IndexAdd {
                        slices: b * m,
                        width: n,
                    },
                    elements,
                    size,
                    1.0,
                )
            },
        })
    }
}
