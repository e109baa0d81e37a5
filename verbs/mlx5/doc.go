// Package mlx5 is the provider for NVIDIA ConnectX-4 and later adapters.
// Package verbs chooses it by itself for devices of the kernel's mlx5 driver,
// so applications do not import it.
//
// It has not yet run on a card. It is checked byte for byte against libmlx5,
// and against a software model of the device.
//
// The package allocates each queue outside the Go heap, one mapping per CQ, QP
// or SRQ, and the kernel pins it until the object is closed. Posting, polling
// and arming are loads and stores: they make no system call and no allocation.
// Package provider says which calls may run concurrently.
//
// A send is announced with one 8-byte store to an uncached doorbell page. With
// RINGLANE_MLX5_BLUEFLAME=1 in the environment when a device is opened, up to 16
// queue pairs at a time get a BlueFlame register instead, through which a single
// small request is pushed whole, saving the card a read of host memory.
package mlx5
