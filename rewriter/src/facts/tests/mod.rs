mod discovery;
mod liveness;
mod stack_frames;
