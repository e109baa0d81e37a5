//go:build !race

package transfer

import (
	"cmp"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

func TestSteadyAllocs(t *testing.T) {
	_, onModel := startModel(t, 2)
	onModel.config.Wait = transport.WaitBusy
	for name, s := range map[string]setting{"shm": {Link: shm}, "tcp": {Link: st.Loopback(st.TCP)}, "rdma": onModel} {
		a, b := s.pair(t)
		local, h := alloc(t, a, 1, 1<<17, 0), alloc(t, b, 2, 1<<17, readWrite).Handle()
		ctx, small, large := t.Context(), Range{Length: 100}, Range{100, 100, 1 << 16}
		batch := Batch{Local: local, Remote: h, Ranges: []Range{small, large}}
		allocs := testing.AllocsPerRun(50, func() {
			st.Must(t, cmp.Or(a.Read(ctx, local, h, small, large), a.Write(ctx, local, h, small, large), a.StartRead(ctx, &batch), batch.Wait(ctx)))
		})
		if s.checkPath(t, a); allocs != 0 {
			t.Errorf("%v allocations on %s", allocs, name)
		}
	}
}
