//! Runs a program under DynamoRIO and reads its event stream.
