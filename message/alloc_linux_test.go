//go:build !race

package message

import (
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

func TestSteadyAllocs(t *testing.T) {
	for link, sizes := range map[string][]int{st.SHM: {64, large}, st.TCP: {64}} {
		a, b := pair(t, st.Loopback(link), Config{Checksum: true})
		for _, n := range sizes {
			if n == large {
				warm(t, shm, a, b, n)
			}
			p := make([]byte, n)
			batch := [][]byte{p}
			allocs := testing.AllocsPerRun(100, func() {
				for _, err := range [...]error{a.Send(p), build(a, p, 0, Draft.Queue), a.SendBatch(batch), expect(b, p), expect(b, p), expect(b, p)} {
					st.Must(t, err)
				}
			})
			if allocs != 0 {
				t.Errorf("%d bytes on %s: %v allocations", n, link, allocs)
			}
		}
	}
}
