//! Works out from a job's specification which machines and disks it is billed for.

use candle_meter_input::{Error, excerpt, invalid, require};
use candle_meter_prices::{Prices, Quote, Resource, Shape};

use super::messages::{Job, JobSpec};

const DEFAULT_DISK_TYPE: &str = "pd-ssd";
const DEFAULT_DISK_GIB: f64 = 100.0;

/// A number of identical machines, each with a boot disk.
pub(super) struct WorkerPool {
    pub(super) shape: Shape,
    pub(super) replicas: f64,
    disk_type: String,
    disk_gib: f64,
}

impl WorkerPool {
    /// One machine with the default disk.
    pub(super) fn single(shape: Shape) -> Self {
        Self {
            shape,
            replicas: 1.0,
            disk_type: DEFAULT_DISK_TYPE.to_owned(),
            disk_gib: DEFAULT_DISK_GIB,
        }
    }

    pub(super) fn disk_name(&self) -> String {
        let region = &self.shape.region;
        format!("{} GiB of {}:{region}", self.disk_gib, self.disk_type)
    }

    /// The price of one machine's disk. Disks have no spot price.
    pub(super) fn quote_disk<'a>(&self, prices: &'a Prices) -> Result<Quote<'a>, Error> {
        let (disk_type, mut shape) = (&self.disk_type, self.shape.clone());
        shape.spot = false;
        let disk = Resource::Disk(disk_type.to_lowercase());
        let quote = prices.quote_resource(&shape, disk, self.disk_gib);
        quote.ok_or_else(|| {
            invalid!(
                "no price is known for {disk_type} disks in {}",
                shape.region
            )
        })
    }
}

/// The pools of a job, or the reason why they cannot be priced.
pub(super) fn worker_pools(spec: &JobSpec, job: &Job) -> Result<Vec<WorkerPool>, Error> {
    let region = job.region().ok_or(invalid!("its name has no location"))?;
    require!(
        spec.persistent_resource_id.is_empty(),
        "it ran on a persistent resource, which is billed separately"
    );
    let spot = is_spot(&spec.strategy())?;
    let mut pools = Vec::new();
    for (index, pool_spec) in spec.worker_pool_specs.iter().enumerate() {
        let (machine, disk) = (&pool_spec.machine_spec, &pool_spec.disk_spec);
        // A pool's position gives its role, so one may be empty. The first has one replica by
        // default.
        let replicas = pool_spec
            .replica_count
            .map_or(i64::from(index == 0), |count| count.0);
        if replicas <= 0 || machine.machine_type.is_empty() {
            continue;
        }
        let (gpu, gpus) = (machine.accelerator(), machine.accelerator_count.0);
        let shape = Shape::new("vertex", &machine.machine_type, region);
        let mut shape = shape.with_gpus(gpu.as_deref(), gpus as f64)?;
        shape.spot = spot;
        if shape.gpu.is_none() {
            shape = shape.with_fixed_gpus();
        }
        require!(
            shape.gpu.is_some() || gpu.is_some() == (gpus > 0),
            "a pool has only one of acceleratorType and acceleratorCount"
        );
        let mut pool = WorkerPool::single(shape);
        pool.replicas = replicas as f64;
        if !disk.boot_disk_type.is_empty() {
            pool.disk_type.clone_from(&disk.boot_disk_type);
        }
        if disk.boot_disk_size_gb.0 > 0 {
            pool.disk_gib = disk.boot_disk_size_gb.0 as f64;
        }
        pools.push(pool);
    }
    require!(!pools.is_empty(), "it names no machine");
    Ok(pools)
}

fn is_spot(strategy: &str) -> Result<bool, Error> {
    match strategy {
        "SPOT" | "LOW_COST" => Ok(true),
        "ON_DEMAND" | "STANDARD" | "UNSPECIFIED" | "STRATEGY_UNSPECIFIED" => Ok(false),
        "FLEX_START" => Err(invalid!("no price is known for flex start")),
        other => Err(invalid!(
            "its scheduling strategy {:?} is not known",
            excerpt(other)
        )),
    }
}
