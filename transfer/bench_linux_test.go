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

// BenchmarkSystemCalls counts the calls that the model's kernel serves for each read, with the
// default way of waiting. The model needs a core of its own to answer promptly.
func BenchmarkSystemCalls(b *testing.B) {
	m, s := startModel(b, 1)
	p, owner := s.pair(b)
	local, h := alloc(b, p, 1, 4096, 0), alloc(b, owner, 2, 4096, RemoteRead).Handle()
	read := func() { st.Must(b, p.Read(b.Context(), local, h, whole(local))) }
	for range 2000 { // a caller begins by sleeping, and finds out that polling pays
		read()
	}
	before := systemCalls(m)
	for b.Loop() {
		read()
	}
	b.ReportMetric(float64(systemCalls(m)-before)/float64(b.N), "calls/op")
}
