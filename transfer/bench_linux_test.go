package transfer

import (
	"cmp"
	"os"
	"regexp"
	"strconv"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// sharedMemory returns the whole host's shared memory in MiB.
func sharedMemory(b *testing.B) float64 {
	text, err := os.ReadFile("/proc/meminfo")
	st.Must(b, err)
	kib, err := strconv.ParseFloat(string(regexp.MustCompile(`\nShmem: +(\d+)`).FindSubmatch(text)[1]), 64)
	st.Must(b, err)
	return kib / 1024
}

// BenchmarkReaders reports the shared memory that sixteen readers of one 64 MiB value
// add on shm, their connections included. It needs a quiet host.
func BenchmarkReaders(b *testing.B) {
	const size, readers = 64 << 20, 16
	s := setting{Link: shm}
	_, address := s.startServer(b)
	h := ask(b, s.dial(b, address), "alloc 0 %d %d", size, RemoteRead)
	memory, added := make([]byte, size), 0.0
	for b.Loop() {
		before := sharedMemory(b)
		var peers []*Peer
		for range readers {
			p := s.dial(b, address)
			local, err := p.engine.Register(memory, 0)
			st.Must(b, cmp.Or(err, p.Read(b.Context(), local, h, whole(local))))
			s.checkPath(b, p)
			peers = append(peers, p)
		}
		added = max(added, sharedMemory(b)-before)
		for _, p := range peers {
			st.Must(b, p.engine.Close())
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(added, "MiB-added")
}
