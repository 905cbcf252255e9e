<!-- A two-wheeled robot of 1 kg, held to a vertical plane. One motor turns both wheels against the body. -->
<mujoco model="balancer">
  <option timestep="0.005" integrator="implicitfast"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.7 0.8 0.9" rgb2="1 1 1" width="32" height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.6 0.6 0.6" rgb2="0.5 0.5 0.5" width="64" height="64"/>
    <material name="floor" texture="tiles" texrepeat="5 5" texuniform="true"/>
  </asset>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.1" material="floor"/>
    <body name="chassis" pos="0 0 0.05">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <joint name="pitch" axis="0 1 0"/>
      <geom type="box" size="0.025 0.07 0.12" pos="0 0 0.12" mass="0.8" rgba="0.2 0.45 0.8 1" contype="0" conaffinity="0"/>
      <body name="wheels">
        <joint name="axle" axis="0 1 0" damping="0.001" armature="0.0002"/>
        <geom name="left" size="0.05" pos="0 0.11 0" mass="0.1" rgba="0.15 0.15 0.15 1"/>
        <geom name="right" size="0.05" pos="0 -0.11 0" mass="0.1" rgba="0.15 0.15 0.15 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="torque" joint="axle" ctrlrange="-0.3 0.3"/>
  </actuator>
  <sensor>
    <jointpos name="tilt" joint="pitch"/>
    <jointvel name="tilt_rate" joint="pitch"/>
    <jointpos name="wheel_angle" joint="axle"/>
    <jointvel name="wheel_speed" joint="axle"/>
  </sensor>
</mujoco>
