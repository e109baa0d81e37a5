//go:build !linux

// Doctor checks a Linux host for Ringlane's links.
package main

import (
	"fmt"
	"runtime"
)

func main() {
	fmt.Printf("On %s Ringlane uses plain TCP and UDP, which need no set-up. Shared memory and RDMA need Linux.\n", runtime.GOOS)
}
