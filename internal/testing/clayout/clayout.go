//go:build linux

// Package clayout gives tests bytes that a C compiler laid out from the system's
// headers, as a witness that owes nothing to this module's encoders.
package clayout

import (
	_ "embed"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

//go:embed testdata/layout.c
var source []byte

// Load compiles and runs testdata/layout.c, and returns its samples by name.
func Load(t *testing.T) map[string][]byte {
	t.Helper()
	compiler := proctest.NeedTool(t, "gcc", "gcc")
	for header, debianPackage := range map[string]string{
		"/usr/include/infiniband/umad_sa.h": "libibumad-dev",
		"/usr/include/infiniband/ib.h":      "librdmacm-dev",
	} {
		if _, err := os.Stat(header); err != nil {
			proctest.Missing(t, header, debianPackage)
		}
	}
	program := filepath.Join(t.TempDir(), "layout")
	if err := os.WriteFile(program+".c", source, 0o600); err != nil {
		t.Fatal(err)
	}
	proctest.Run(t, proctest.Command(compiler, "-o", program, program+".c"))

	samples := make(map[string][]byte)
	for line := range strings.Lines(proctest.Run(t, proctest.Command(program))) {
		name, digits, _ := strings.Cut(strings.TrimSpace(line), " ")
		b, err := hex.DecodeString(digits)
		if err != nil {
			t.Fatalf("sample %s: %v", name, err)
		}
		samples[name] = b
	}
	return samples
}

// Path returns the i'th of the six path records in the samples.
func Path(i int) sa.PathRecord {
	n := uint8(i)
	return sa.PathRecord{
		ServiceID: 0x0102030405060700 + uint64(n), DGID: GID(0x10 + n), SGID: GID(0x20 + n),
		DLID: 0x1230 + uint16(n), SLID: 0x4560 + uint16(n),
		FlowLabel: 0xabcd0 + uint32(n), HopLimit: 0x80 + n, TrafficClass: 0x90 + n,
		Reversible: i%2 == 0, NumPaths: 0x41 + n, PKey: 0x8010 + uint16(n), QoSClass: 0x9a0 + uint16(n), SL: 9 + n,
		MTUSelector: sa.Exactly, MTU: verbs.MTU256 + verbs.MTU(n%5),
		RateSelector: sa.LessThan, Rate: sa.Rate(16 + n),
		PacketLifetimeSelector: sa.Best, PacketLifetime: 0x21 + n, Preference: 0x70 + n,
	}
}

// GID returns the GID that the samples make from a seed.
func GID(seed uint8) verbs.GID { return verbs.GID{0: 0xfe, 1: 0x80, 8: 0x02, 15: seed} }
