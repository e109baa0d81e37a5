package side

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

func TestRailTakesTheTrafficClass(t *testing.T) {
	t.Setenv("RINGLANE_TRAFFIC_CLASS", "104")
	st.CheckLeaks(t)
	model.Start(t)
	var domain Domain
	defer domain.Close()
	_, guest := invite(t, st.RDMA, "", RailConfig{Domain: &domain, Target: true})
	rail, err := guest.DialRail(t.Context(), guest.FirstPath(), 1, RailConfig{Domain: &domain})
	st.Must(t, err)
	defer rail.Close()
	attr, err := rail.qp.Query()
	st.Must(t, err)
	st.Equal(t, "the class", attr.Path.TrafficClass, 104)
}
