//! Lists an instance's adapters.

use wgpu::Adapter;

pub async fn enumerate(descriptor: wgpu::InstanceDescriptor) -> Vec<Adapter> {
    #[cfg(target_os = "linux")]
    super::wayland::silence_without_desktop();
    let backends = descriptor.backends;
    wgpu::Instance::new(descriptor).enumerate_adapters(backends).await
}
