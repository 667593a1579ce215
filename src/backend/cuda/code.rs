//! Instructions that are ready to launch: their kernels loaded, and every address filled in.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUfunction_attribute;
use cudarc::driver::{CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg};

use super::Gpu;
use super::launch::{Field, Launch, PackedArguments};
use super::lower::Lowering;
use super::memory::Memory;
use super::schedule::{Branch, Step};
use crate::tape::instruction::Instruction;
use crate::tape::{Allocation, Buffer, Place};

struct Kernel {
    function: CudaFunction,
    config: LaunchConfig,
    arguments: PackedArguments,
}

impl Kernel {
    fn new(gpu: &Gpu, launch: &Launch, address: impl Fn(Field) -> u64) -> Result<Self> {
        let function = gpu.function(launch.module, &launch.kernel)?;
        if launch.shared_bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, launch.shared_bytes as i32)?;
        }
        let config = LaunchConfig {
            grid_dim: launch.grid.map(|blocks| blocks as u32).into(),
            block_dim: (launch.threads as u32, 1, 1),
            shared_mem_bytes: launch.shared_bytes as u32,
        };
        Ok(Self { function, config, arguments: launch.pack(address)? })
    }
}

pub struct Code {
    /// For each instruction.
    kernels: Vec<Vec<Kernel>>,
    /// For each branch, its scratch memory and its arrival counters.
    workspaces: [Memory; Branch::ALL.len()],
}

impl Code {
    pub fn new(
        gpu: &Gpu,
        stream: &Arc<CudaStream>,
        lowering: &Lowering,
        instructions: &[Instruction],
        address: impl Fn(Buffer) -> u64,
    ) -> Result<Self> {
        let lowered: Vec<(Branch, Vec<Launch>)> =
            instructions.iter().map(Branch::of).zip(lowering.launches(instructions)).collect();
        let workspace = |branch: Branch| {
            let launches = lowered.iter().filter(|it| it.0 == branch).flat_map(|it| &it.1);
            let most = |need: fn(&Launch) -> usize| launches.clone().map(need).max().unwrap_or(0);
            let scratch = Allocation { bytes: most(|launch| launch.scratch_bytes), zeroed: false };
            let arrivals = Allocation { bytes: 4 * most(|launch| launch.arrival_counters), zeroed: true };
            Memory::new(gpu, stream, &[scratch, arrivals])
        };
        let workspaces = [workspace(Branch::Main)?, workspace(Branch::Side)?, workspace(Branch::Sums)?];
        let prepare = |(branch, launches): &(Branch, Vec<Launch>)| {
            let workspace = &workspaces[*branch as usize];
            let address = |field| match field {
                Field::Buffer(buffer) => address(buffer),
                Field::Scratch(offset) => workspace.address(Place { allocation: 0, offset }),
                Field::Arrivals => workspace.address(Place { allocation: 1, offset: 0 }),
                Field::Null | Field::Word(_) => 0,
            };
            launches.iter().map(|launch| Kernel::new(gpu, launch, address)).collect()
        };
        Ok(Self { kernels: lowered.iter().map(prepare).collect::<Result<_>>()?, workspaces })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workspaces.iter().map(Memory::bytes).sum()
    }

    pub fn does_nothing(&self, instruction: usize) -> bool {
        self.kernels[instruction].is_empty()
    }

    pub fn launch(&self, stream: &CudaStream, instruction: usize) -> Result<(), DriverError> {
        self.kernels[instruction].iter().try_for_each(|kernel| {
            // SAFETY: the arguments follow the kernel's struct, and point into allocations that outlive the work.
            unsafe { stream.launch_builder(&kernel.function).arg(&kernel.arguments).launch(kernel.config) }
                .map(drop)
        })
    }

    /// `streams` has one for each branch. While the main one is being captured, waiting for it draws the others
    /// into the same graph. `exchange` queues an instruction's collective, if it is one.
    pub fn launch_branches(
        &self,
        streams: [&CudaStream; Branch::ALL.len()],
        steps: &[Step],
        exchange: impl Fn(&CudaStream, usize) -> Result<()>,
    ) -> Result<()> {
        let (main, mut finished) = (streams[Branch::Main as usize], HashMap::new());
        for &step in steps {
            match step {
                Step::Run(Branch::Main, instruction) => self.launch(main, instruction)?,
                Step::Run(branch, instruction) => {
                    let stream = streams[branch as usize];
                    stream.join(main)?;
                    self.launch(stream, instruction)?;
                    exchange(stream, instruction)?;
                    finished.insert(instruction, stream.record_event(None)?);
                }
                Step::Join(branch, instruction) => streams[branch as usize].wait(&finished[&instruction])?,
            }
        }
        Ok(())
    }
}
