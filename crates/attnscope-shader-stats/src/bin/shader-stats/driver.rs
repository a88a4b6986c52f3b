//! Has the Vulkan driver compile a shader, and say what it made.

use crate::shader::Shader;
use anyhow::{Context, Result};
use ash::khr::pipeline_executable_properties as executables;
use ash::{ext, khr, vk};

pub struct Compiled {
    /// Vector registers.
    pub registers: u64,
    /// Spilled registers of either kind, or words of scratch memory if those are more.
    pub spills: u64,
    pub workgroup_bytes: u64,
    pub assembly: String,
}

/// It destroys no Vulkan object, since the process ends after a few dozen shaders.
pub struct Driver {
    _loader: ash::Entry,
    device: ash::Device,
    executables: executables::Device,
}

impl Driver {
    /// With robust buffer access, as wgpu opens a device, since that changes the code.
    pub fn open() -> Result<Self> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let instance_info = vk::InstanceCreateInfo::default().application_info(&application);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let extensions = [executables::NAME, khr::cooperative_matrix::NAME, ext::robustness2::NAME]
            .map(|name| name.as_ptr());
        let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
        let mut robustness =
            vk::PhysicalDeviceRobustness2FeaturesEXT::default().robust_buffer_access2(true);
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut statistics = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
            .pipeline_executable_info(true);
        let device_info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut robustness)
            .push_next(&mut matrices)
            .push_next(&mut statistics);

        // SAFETY: each description outlives the call that reads it, and the loader stays loaded.
        unsafe {
            let loader = ash::Entry::load()?;
            let instance = loader.create_instance(&instance_info, None)?;
            let chip = *instance.enumerate_physical_devices()?.first().context("no device")?;
            let device = instance.create_device(chip, &device_info, None)?;
            let executables = executables::Device::new(&instance, &device);
            Ok(Self { _loader: loader, device, executables })
        }
    }

    pub fn compile(&self, shader: &Shader) -> Result<Compiled> {
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.pipeline(shader)?);
        // SAFETY: the pipeline was made to capture its statistics.
        let statistics =
            unsafe { self.executables.get_pipeline_executable_statistics(&executable)? };
        let statistic = |name| {
            let found = statistics.iter().find(|statistic| statistic.name_as_c_str() == Ok(name));
            let found = found.with_context(|| format!("the driver has no statistic {name:?}"))?;
            // SAFETY: the driver has filled the union, and any bits are a valid u64.
            anyhow::Ok(unsafe { found.value.u64 })
        };
        let spilled = statistic(c"Spilled VGPRs")? + statistic(c"Spilled SGPRs")?;
        Ok(Compiled {
            registers: statistic(c"VGPRs")?,
            spills: spilled.max(statistic(c"Scratch size")?.div_ceil(4)),
            workgroup_bytes: statistic(c"LDS size")?,
            assembly: self.assembly(&executable)?,
        })
    }

    fn pipeline(&self, shader: &Shader) -> Result<vk::Pipeline> {
        let spirv = shader.to_spirv()?;
        let bindings: Vec<_> = shader
            .bindings()
            .map(|binding| {
                let kind = if binding.is_uniform {
                    vk::DescriptorType::UNIFORM_BUFFER
                } else {
                    vk::DescriptorType::STORAGE_BUFFER
                };
                vk::DescriptorSetLayoutBinding::default()
                    .binding(binding.slot)
                    .descriptor_type(kind)
                    .descriptor_count(1)
                    .stage_flags(vk::ShaderStageFlags::COMPUTE)
            })
            .collect();
        let captures = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
            | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;

        // SAFETY: each description outlives the call that reads it. naga has validated the shader,
        // and the layout has each of its bindings, which the library always puts in one group.
        unsafe {
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [self.device.create_descriptor_set_layout(&set, None)?];
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            let module = vk::ShaderModuleCreateInfo::default().code(&spirv);
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .flags(vk::PipelineShaderStageCreateFlags::ALLOW_VARYING_SUBGROUP_SIZE)
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(self.device.create_shader_module(&module, None)?)
                .name(c"main");
            let pipeline = vk::ComputePipelineCreateInfo::default()
                .flags(captures)
                .stage(stage)
                .layout(self.device.create_pipeline_layout(&layout, None)?);
            let made =
                self.device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None);
            Ok(made.map_err(|(_, error)| error)?[0])
        }
    }

    /// The last of the forms that the shader went through.
    fn assembly(&self, executable: &vk::PipelineExecutableInfoKHR<'_>) -> Result<String> {
        let fill = self.executables.fp().get_pipeline_executable_internal_representations_khr;
        // SAFETY: the pipeline was made to capture these. The first call gives their sizes, and the
        // second writes that much into a buffer which outlives it, and skips the forms with none.
        unsafe {
            let mut forms =
                self.executables.get_pipeline_executable_internal_representations(executable)?;
            let last = forms.last_mut().context("the driver gave no assembly")?;
            let mut text = vec![0u8; last.data_size];
            last.p_data = text.as_mut_ptr().cast();
            fill(self.device.handle(), executable, &mut (forms.len() as u32), forms.as_mut_ptr())
                .result()?;
            Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
        }
    }
}
