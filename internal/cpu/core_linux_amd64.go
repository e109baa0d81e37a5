package cpu

import "github.com/klauspost/cpuid/v2"

var hasRDTSCP = cpuid.CPU.Has(cpuid.RDTSCP)

// coreRegister spares a system call: Linux keeps the core's number in the low
// 12 bits of the register that RDTSCP reads.
func coreRegister() (core int, ok bool) {
	if !hasRDTSCP {
		return 0, false
	}
	return int(tscAux() & 0xfff), true
}

func tscAux() uint32
