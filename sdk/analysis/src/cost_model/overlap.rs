//! [`Overlap`]: the host launches kernels while the GPU runs earlier ones, so the slower of the two sets a step's time.

/// A step takes this norm of the two times. It is a little more than their maximum where they are close, as some
/// parts of a step then wait for the host and others for the GPU.
const NORM: f64 = 8.0;
/// A host that also times each operator may take so many times as long for a launch.
const SLOW_HOST: f64 = 2.0;

/// Whether kernels keep a GPU busy even if the host is slower than the nominal time of their launches.
pub fn outlasts_launches(kernels_s: f64, launches_s: f64) -> bool {
    kernels_s > SLOW_HOST * launches_s
}

/// The shares of the host's time and of the GPU's that add up to a step's time.
#[derive(Clone, Copy, Debug)]
pub struct Overlap {
    /// That of the launches.
    pub host: f64,
    /// That of the kernels.
    pub gpu: f64,
}

impl Overlap {
    /// The usual log errors of estimates of the two times. Hosts differ widely, and long kernels are measured.
    pub const UNCERTAINTY: [f64; 2] = [0.4, 0.1];
    /// For times that simply add up.
    pub const NONE: Self = Self {
        host: 1.0,
        gpu: 1.0,
    };

    /// From the two times of a whole step, in any one unit.
    pub fn new(host: f64, gpu: f64) -> Self {
        let both = Self::total(host, gpu).max(f64::MIN_POSITIVE);
        let [host, gpu] = [host, gpu].map(|time| (time / both).powf(NORM - 1.0));
        Self { host, gpu }
    }

    /// The time of a step with these two times.
    pub fn total(host: f64, gpu: f64) -> f64 {
        let slower = host.max(gpu);
        let ratio = host.min(gpu) / slower.max(f64::MIN_POSITIVE);
        slower * (1.0 + ratio.powf(NORM)).powf(NORM.recip())
    }

    /// The two times of a step that took this `total`, from estimates of them. It shows only the slower one, which is
    /// taken to be the one whose estimate then errs the least.
    pub fn split(total: f64, estimates @ [host, gpu]: [f64; 2]) -> [f64; 2] {
        let with_faster = |faster: f64| {
            let faster = faster.min(total / Self::total(1.0, 1.0));
            [
                (total.powf(NORM) - faster.powf(NORM)).powf(NORM.recip()),
                faster,
            ]
        };
        let error = |times: [f64; 2]| {
            (0..2)
                .map(|side| {
                    ((times[side] / estimates[side]).ln() / Self::UNCERTAINTY[side]).powi(2)
                })
                .sum::<f64>()
        };
        let (waiting, [slower, faster]) = (with_faster(gpu), with_faster(host));
        if error(waiting) < error([faster, slower]) {
            waiting
        } else {
            [faster, slower]
        }
    }
}
