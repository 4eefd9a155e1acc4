mod discovery;
mod liveness;
mod slots;
mod stack_frames;
